"""The limit on the number of groups, which is that on a process's open files."""

import os
import resource

from fabricore.collectives.communicator import Communicator
from fabricore.control.fingerprint import Call
from fabricore.errors import FabricoreError

_FILES_FOR_EACH_MEMBER = 3  # A socket each for torch's group, for our own, and for that between the hosts' leaders.
_SPARE_FILES = 64  # For the group's listeners and segment, and so that the program can still save its work.


def agree_on_room(communicator: Communicator, call: Call, size: int) -> None:
    """A barrier that raises on every member if one has no room for a group of `size` members.

    gloo would fail on that member alone, or end its process, and leave the others waiting for a connection.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    used = len(os.listdir("/dev/fd"))
    if limit != resource.RLIM_INFINITY and used + _FILES_FOR_EACH_MEMBER * size + _SPARE_FILES > limit:
        problem = (
            f"there is no room for another group, with {used} of at most {limit} files open. Use groups again, tear "
            "down those that are done with, or raise `ulimit -n`."
        )
        communicator.fail(call, FabricoreError(problem))
    communicator.barrier(call)
