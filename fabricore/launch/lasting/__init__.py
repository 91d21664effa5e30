"""`fabric.start()`: ranks that stay up, and run one function after another.

To the rest of `launch`, they are an ordinary launch of the function `worker.serve`, which takes each *run* from the
rank's control socket. After a run that has failed, the ranks *recover*: they give every group new connections, and
keep the objects that refer to those groups.
"""
