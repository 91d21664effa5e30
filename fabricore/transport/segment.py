"""A block of shared memory without a name, and the POSIX semaphores that live in it."""

import ctypes
import mmap
import os
import sys
import time
from typing import NamedTuple

from fabricore.serialization.buffers import buffer_of

DIRECTORY = "/dev/shm"
# The first bytes hold the nonce. The rest of the first page is the transport's.
NONCE_SIZE = 16
# A cache line, which is more than any libc's `sem_t`.
SEMAPHORE_SIZE = 64

AVAILABLE = sys.platform == "linux"

if AVAILABLE:
    # These never block, so they keep the GIL, which is twice as fast.
    _quick = ctypes.PyDLL(None)
    if not hasattr(_quick, "sem_post"):
        _quick = ctypes.PyDLL("libpthread.so.0")
    sem_init, sem_post, sem_trywait = _quick.sem_init, _quick.sem_post, _quick.sem_trywait
    _sem_timedwait = ctypes.CDLL(_quick._name).sem_timedwait


def sem_wait_for(semaphore: ctypes.c_void_p, seconds: float) -> bool:
    """Sleep until the semaphore is taken, the time is up or a signal arrives."""
    until = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return not _sem_timedwait(semaphore, until)


class Offer(NamedTuple):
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
    def create(cls, size: int) -> tuple["Segment", Offer]:
        """The caller closes the offer's descriptor once the others have attached."""
        descriptor = os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
        try:
            # Take the pages now. On a full tmpfs, touching one later would be a SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
            segment = cls(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        nonce = os.urandom(NONCE_SIZE)
        segment.memory[:NONCE_SIZE] = nonce
        return segment, Offer(os.getpid(), descriptor, size, os.fstat(descriptor).st_dev, nonce)

    @classmethod
    def attach(cls, offer: Offer) -> "Segment | None":
        """`None` if this process does not share memory with the one that made the offer."""
        path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
        try:
            # On another host that path is some stranger's file, so look before opening it.
            found = os.stat(path)
            if (found.st_dev, found.st_size, os.stat(DIRECTORY).st_dev) != (offer.device, offer.size, offer.device):
                return None
            with open(path, "r+b", buffering=0) as file:
                return cls(file.fileno(), offer.size) if file.read(NONCE_SIZE) == offer.nonce else None
        except OSError:
            return None

    def semaphore(self, offset: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.address + offset)
