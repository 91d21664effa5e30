"""Who may read a file, so that the one that replaces it can be open to nobody else."""

import contextlib
import os
import stat
from typing import NamedTuple

_ACL = "system.posix_acl_access"
_HAS_ACLS = hasattr(os, "getxattr")


class Access(NamedTuple):
    mode: int
    group: int | None = None
    acl: bytes | None = None

    @classmethod
    def of(cls, path: str) -> "Access":
        status, acl = os.stat(path), None
        # Most files have no ACL, and many filesystems know none.
        with contextlib.suppress(OSError):
            acl = os.getxattr(path, _ACL) if _HAS_ACLS else None
        return cls(stat.S_IMODE(status.st_mode), status.st_gid, acl)

    def behind(self, other: "Access", is_folder: bool) -> "Access":
        """What is left of this if a reader must also enter the folder, or read the file, that has `other`."""
        needed, mode = stat.S_IXOTH if is_folder else stat.S_IROTH, self.mode
        admits_all, admits_group = other.mode & needed, other.mode & needed << 3
        if not admits_all:
            mode &= ~stat.S_IRWXO
        if not admits_group or (not admits_all and other.group != self.group):
            mode &= ~stat.S_IRWXG
        return self._replace(mode=mode)

    def for_folder(self) -> "Access":
        """Whoever may read the files may enter their folder. It keeps the ACL that it inherits."""
        return Access(self.mode | stat.S_IRWXU | (self.mode & 0o044) >> 2, self.group)

    def give_to(self, descriptor: int) -> None:
        """A mounted bucket refuses all of this, and has one mode for all its files."""
        status, mode = os.fstat(descriptor), self.mode
        try:
            if self.group not in (None, status.st_gid):
                os.fchown(descriptor, -1, self.group or 0)
            if self.acl is not None:
                os.setxattr(descriptor, _ACL, self.acl)
        except OSError:
            # The group's bits would let in other people than they did.
            mode &= ~stat.S_IRWXG
        if self.acl is None and _HAS_ACLS and stat.S_ISREG(status.st_mode):
            with contextlib.suppress(OSError):
                os.removexattr(descriptor, _ACL)
        with contextlib.suppress(OSError):
            os.fchmod(descriptor, mode | status.st_mode & stat.S_ISGID)
