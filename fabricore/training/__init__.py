"""Setting up modules, optimizers and loaders; precision, seeds and checkpoints. Users reach it through `Fabric`."""

__all__: list[str] = []
