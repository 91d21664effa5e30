"""A block of shared memory without a name, and the POSIX semaphores that live in it."""

import ctypes
import mmap
import os
import sys
import time
from typing import NamedTuple

from fabricore.serialization.buffers import buffer_of

DIRECTORY = "/dev/shm"
NONCE_SIZE = 16  # Random bytes at the start, by which another process knows that it has opened the right memory.
SEMAPHORE_SIZE = 64  # Bytes. One cache line, which is more than any libc's `sem_t`.

AVAILABLE = sys.platform == "linux"

if AVAILABLE:
    # These three never block, so they need not release the GIL, and keeping it makes them twice as fast. Before
    # glibc 2.34 they are in a library of their own.
    _libc_with_gil = ctypes.PyDLL(None)
    if not hasattr(_libc_with_gil, "sem_post"):
        _libc_with_gil = ctypes.PyDLL("libpthread.so.0")
    sem_init, sem_post, sem_trywait = _libc_with_gil.sem_init, _libc_with_gil.sem_post, _libc_with_gil.sem_trywait
    _libc = ctypes.CDLL(_libc_with_gil._name)
    # Before glibc 2.30 a wait can end only by the wall clock, and lasts longer if that is set back.
    _clock = time.CLOCK_MONOTONIC if hasattr(_libc, "sem_clockwait") else time.CLOCK_REALTIME


def sem_wait_for(semaphore: ctypes.c_void_p, seconds: float) -> bool:
    """Sleep until the semaphore is taken, the time is up or a signal arrives. Returns whether it was taken."""
    until = (ctypes.c_long * 2)(*divmod(time.clock_gettime_ns(_clock) + int(seconds * 1e9), 10**9))
    if _clock == time.CLOCK_MONOTONIC:
        return not _libc.sem_clockwait(semaphore, _clock, until)
    return not _libc.sem_timedwait(semaphore, until)


def _nameless_file() -> int:
    """In `DIRECTORY` where that can be, so that the limit which an administrator has put on it holds."""
    try:
        return os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
    except OSError:
        # Sandboxes such as gVisor have no O_TMPFILE, and some containers lack the directory.
        return os.memfd_create("fabricore")


def _own_device() -> int:
    """The file system that this process's segments are on."""
    with open(_nameless_file(), "rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_dev


class SegmentHandle(NamedTuple):
    """What another process needs to open a segment, and to prove that it is the same memory."""

    pid: int
    descriptor: int
    size: int
    device: int
    nonce: bytes


class Segment:
    """The file is never linked into its directory, so the kernel frees it when its last user ends, however it ends."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.memory = mmap.mmap(descriptor, size)
        self.address = buffer_of(self.memory).address

    @classmethod
    def create(cls, size: int) -> tuple["Segment", SegmentHandle]:
        """The caller closes the handle's descriptor once the others have attached."""
        descriptor = _nameless_file()
        try:
            # Reserve the pages now. On a full tmpfs, touching one later would be a SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
            segment = cls(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        nonce = os.urandom(NONCE_SIZE)
        segment.memory[:NONCE_SIZE] = nonce
        return segment, SegmentHandle(os.getpid(), descriptor, size, os.fstat(descriptor).st_dev, nonce)

    @classmethod
    def attach(cls, handle: SegmentHandle) -> "Segment | None":
        """`None` if this process does not share memory with the one that created the segment."""
        path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
        try:
            # On another host, that path may be any file of an unrelated process, so check it before opening it.
            found = os.stat(path)
            if (found.st_dev, found.st_size, _own_device()) != (handle.device, handle.size, handle.device):
                return None
            with open(path, "r+b", buffering=0) as file:
                return cls(file.fileno(), handle.size) if file.read(NONCE_SIZE) == handle.nonce else None
        except OSError:
            return None

    def semaphore(self, offset: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.address + offset)
