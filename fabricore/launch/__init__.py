"""Starting ranks, watching them and cleaning up. Knows nothing of models, and has no public names.

This file imports nothing, because the keeper process runs from this package without torch.
"""

__all__: list[str] = []
