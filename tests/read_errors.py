"""A disk that fails at a chosen read."""

import builtins
import io
from unittest import mock


class FailingFile(io.BufferedReader):
    """Raises at one read of all the files that share `countdown`."""

    def __init__(self, path, countdown, error):
        super().__init__(io.FileIO(path))
        self._countdown, self._error = countdown, error

    def _count(self):
        self._countdown[0] -= 1
        if self._countdown[0] == 0:
            raise self._error

    def read(self, *args):
        return self._count() or super().read(*args)

    def readinto(self, buffer):
        return self._count() or super().readinto(buffer)


def failing_reads(folder, countdown, error):
    plain_open = open

    def opener(path, mode="r", *args, **kwargs):
        is_ours = mode == "rb" and str(path).startswith(str(folder))
        return FailingFile(path, countdown, error) if is_ours else plain_open(path, mode, *args, **kwargs)

    return mock.patch.object(builtins, "open", opener)
