"""The file that gives all of a user's jobs one secret, on every node that has their home folder."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from fabricore._utils.env import read_variable


def new_secret() -> str:
    return secrets.token_hex(32)


def read_user_secret() -> tuple[str, Path]:
    """The secret and its file, which is made if there is none. Raises `OSError` if it cannot be had or trusted."""
    path = Path(os.path.expanduser("~"), ".fabricore", "secret")
    try:
        _ensure(path)
    except OSError:
        # Containers often have no home to write to. Ranks that are all on one node need none to share a file.
        local_size = read_variable("LOCAL_WORLD_SIZE")
        if local_size is None or local_size != read_variable("WORLD_SIZE"):
            raise
        path = Path(tempfile.gettempdir(), f"fabricore-secret-{os.geteuid()}")
        _ensure(path)
    return _read(path), path


def _ensure(path: Path) -> None:
    """Many ranks may get here at once. A link never replaces a file, so the first wins, and is whole when it shows."""
    if not path.is_absolute():
        raise OSError("this user has no home folder")
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    # A temporary file is readable by its owner alone, whatever the umask.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(new_secret(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read(path: Path) -> str:
    with path.open("rb") as file:
        status, secret = os.fstat(file.fileno()), os.fsdecode(file.read()).strip()
    if status.st_uid not in (os.geteuid(), 0):
        fault = "belongs to another user"
    elif status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        # Closing it now would not help, since somebody may have read it.
        fault = f"is open to other users (mode {stat.S_IMODE(status.st_mode):o})"
    elif not secret:
        fault = "is empty"
    else:
        return secret
    raise OSError(f"{path} {fault}; delete it, and the next job makes a new one")
