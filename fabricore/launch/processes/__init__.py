"""Ranks in processes of their own, which take their jobs from the caller.

`launcher` starts them, a `supervisor` watches them, and each runs the loop in `worker`. `launch(fn)` is a start, one
run and a stop. Lasting ranks take any number of runs. After one that has failed they *recover*: they give every group
new connections, and keep the objects that refer to those groups.
"""
