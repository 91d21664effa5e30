"""Starting ranks, watching them and cleaning up. This package knows nothing of models, and has no public names.

`launcher` chooses how a job reaches its ranks. A launch in new `processes` involves three kinds:

- The *caller* is the user's process. It serves the store (`store`) and runs a `Supervisor`, which forwards output,
  learns how each rank ends and picks the root cause of a failure.
- The *reaper* is the parent of the ranks, and ends all their descendants (`forkserver.reaper`). For `launch(fn)` it
  usually runs in the *fork server*, which has imported torch already and is kept between launches.
- The *ranks* take over the caller's state (`inherit`) and run the user's function, or run the `script` once more.

Under an outer launcher such as torchrun none of these is started. `cluster` reads the rank from the environment, and
the job runs `in_place`.

This file imports nothing, because the reaper runs from this package without torch.
"""

__all__: list[str] = []
