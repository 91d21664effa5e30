"""Signals during a launch: how they end a rank, and how the caller holds them back and forwards them.

In a rank, a signal becomes an exception, so that `finally` blocks run before the process ends. In the caller of
`launch(fn)`, Ctrl-C and SIGTERM are only counted until the ranks have gone. This module imports no torch.
"""

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from fabricore._utils.env import read_variable

# Interrupts a busy rank after another has failed. It is neither SIGTERM nor SIGINT, because the user's handlers for
# those may save with collectives, or only set a flag.
STOP = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
# Schedulers send these to ask for a checkpoint. They are passed on to the ranks as they are.
USER_SIGNALS = tuple(number for number in (signal.SIGUSR1, signal.SIGUSR2) if number != STOP)

_DEFAULT_SIGTERM_GRACE_SECONDS = 15.0  # Half of what SLURM and Kubernetes allow before they send SIGKILL.
_SIGACTION_BYTES = 256  # Room for `struct sigaction`, which has 152 bytes on Linux.
_POINTER = ctypes.sizeof(ctypes.c_void_p)  # That struct begins with the address of the handler, which is 0 for none.

# The handlers that `set_own_handler` has set, and the signals that a thread has blocked while it forks.
_own_handlers: dict[int, Callable[[int, FrameType | None], None]] = {}
_forking = threading.local()


class Stopped(SystemExit):
    """Unwinds a busy rank because another has failed. As a `SystemExit`, it passes `except Exception`."""

    def __init__(self) -> None:
        super().__init__(1)


class Terminated(SystemExit):
    """Unwinds a process that got SIGTERM and has no handler of its own."""

    # How many there have been in this process, so that code can tell that a library has swallowed one.
    count = 0

    def __init__(self) -> None:
        Terminated.count += 1
        super().__init__(128 + signal.SIGTERM)


def raise_on_stop(
    make_error: Callable[[], BaseException | None] = Stopped, ambient: BaseException | None = None
) -> None:
    """Make `STOP` raise what `make_error` returns, at most once.

    The signal is ignored while an exception other than `ambient` is being handled, so that it does not cut a rank's
    own clean-up short. The supervisor repeats it, so a rank that carries on afterwards is still interrupted.
    """
    raised = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal raised
        # Once the script has ended, an exception would only be printed from inside an exit function.
        is_at_work = threading.main_thread().is_alive() and sys.exc_info()[1] in (None, ambient)
        if not raised and is_at_work and (error := make_error()) is not None:
            raised = True
            raise error

    set_own_handler(STOP, handle)


def raise_on_sigterm() -> None:
    """Make the first SIGTERM raise `Terminated` in this process."""

    def handle(number: int, frame: FrameType | None) -> None:
        # A scheduler signals both the rank and the caller, which forwards it. The second must not stop the unwinding.
        set_own_handler(signal.SIGTERM, lambda *_: None)
        raise Terminated

    set_own_handler(signal.SIGTERM, handle)


def set_own_handler(number: int, handler: Callable[[int, FrameType | None], None]) -> Any:
    """`replace_handler` for this process alone. Its forks get the usual handling of SIGTERM, SIGINT and `STOP`."""
    _own_handlers[number] = handler
    return replace_handler(number, handler)


def _hold_signals_for_fork() -> None:
    """Python forgets a signal that reaches a new fork before its own set-up, and a pool would wait for that child."""
    ours = [number for number, handler in _own_handlers.items() if signal.getsignal(number) == handler]
    _forking.held = set(ours) - signal.pthread_sigmask(signal.SIG_BLOCK, ours) if ours else set()


def _release_signals(is_child: bool) -> None:
    if held := vars(_forking).pop("held", None):
        for number in held if is_child else ():
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, held)


os.register_at_fork(
    before=_hold_signals_for_fork,
    after_in_parent=lambda: _release_signals(is_child=False),
    after_in_child=lambda: _release_signals(is_child=True),
)


def die_of_sigterm() -> None:
    """End this process in such a way that its parent sees SIGTERM as the cause."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def suspend_with(ranks: Callable[[], "SignalTarget | None"]) -> Callable[[int, FrameType | None], None]:
    """A handler for Ctrl-Z that stops the ranks too, and continues them. The terminal signals only the caller."""
    caller = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        target = ranks() if os.getpid() == caller else None
        if target is not None:
            target.signal_groups(signal.SIGSTOP)
        signal.signal(number, signal.SIG_DFL)
        try:
            signal.raise_signal(number)
        finally:
            signal.signal(number, handle)
            if target is not None:
                target.signal_groups(signal.SIGCONT)

    return handle


def has_handler(pid: int, number: int) -> bool:
    """Whether the process `pid` catches the signal. False where /proc does not tell."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
        # The mask is in hexadecimal, with signal 1 as its lowest bit.
        return any(line.startswith("SigCgt:") and int(line.split()[1], 16) >> (number - 1) & 1 for line in status)
    return False


class _NativeHandler:
    """A handler that native code has set, which Python takes for `SIG_DFL` and can neither call nor put back.

    MPICH sets one for SIGUSR1 when mpi4py is imported, and creating Lightning's `Fabric` imports it.
    """

    def __init__(self, number: int) -> None:
        self.action = _exchange_action(number, None)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        ours = _exchange_action(number, self.action)
        try:
            signal.raise_signal(number)
        finally:
            self.action = _exchange_action(number, ours)


def _exchange_action(number: int, action: bytes | None) -> bytes:
    """Return what the system does on this signal, and replace that with `action` if one is given."""
    previous = ctypes.create_string_buffer(_SIGACTION_BYTES)
    ctypes.CDLL(None).sigaction(number, action, previous)
    return previous.raw


def replace_handler(number: int, handler: Callable[[int, FrameType | None], None]) -> Any:
    """Like `signal.signal`, but the result also stands for a native handler. `restore_handler` puts it back."""
    is_native = signal.getsignal(number) in (signal.SIG_DFL, None) and any(_exchange_action(number, None)[:_POINTER])
    native = _NativeHandler(number) if is_native else None
    previous = signal.signal(number, handler)
    return native or previous or signal.SIG_DFL


def restore_handler(number: int, previous: Any) -> None:
    """Undo `replace_handler`."""
    if isinstance(previous, _NativeHandler):
        signal.signal(number, signal.SIG_DFL)
        _exchange_action(number, previous.action)
    else:
        signal.signal(number, previous)


def sigterm_grace() -> float:
    """How many seconds the ranks get between SIGTERM and SIGKILL."""
    value = read_variable("FABRICORE_SIGTERM_GRACE")
    try:
        return _DEFAULT_SIGTERM_GRACE_SECONDS if value is None else float(value)
    except ValueError:
        raise ValueError(f"FABRICORE_SIGTERM_GRACE={value!r} is not a number of seconds.") from None


class SignalTarget(Protocol):
    """The part of `Supervisor` that signals are forwarded to."""

    def interrupt(self) -> None: ...

    def terminate(self, grace: float) -> None: ...

    def interrupt_again(self) -> None: ...

    def withdraw_termination(self) -> bool: ...

    def signal_groups(self, number: int) -> None: ...

    def pass_on(self, number: int, only_if_handled: bool) -> None: ...


class DeferredSignals:
    """Holds back the caller's Ctrl-C and SIGTERM during a launch, so that none can cut the clean-up short.

    Inside the `with` block they are counted, and `forward` passes them on to the ranks. At its end they take effect
    in the caller, through the handlers that it had before. SIGUSR1 and SIGUSR2 are passed on too, but are not held
    back: a handler that the caller has for them runs at once. Ctrl-Z suspends the `ranks`, once those are set, with
    the caller.
    """

    def __init__(self) -> None:
        self.ranks: SignalTarget | None = None
        self.has_had_sigusr1 = False
        self._interrupts = 0
        self._terminations = 0
        self._forwarded = (0, 0)
        # How many of the terminations the ranks have taken as a request to finish.
        self._withdrawn = 0
        self._user_signals: deque[int] = deque()
        self._raises_at_once = False
        self._grace = sigterm_grace()
        self._previous_handlers: dict[int, Any] = {}

    @property
    def any_received(self) -> bool:
        return bool(self._interrupts or self._terminations)

    @property
    def any_fatal(self) -> bool:
        """Whether the end of the block will raise or end the caller, so that the launch needs no result."""
        return bool(self._interrupts) or self.is_terminated

    @property
    def is_terminated(self) -> bool:
        """Whether the end of the block will end the caller."""
        return self._terminations > self._withdrawn and not self._caller_handles_sigterm

    @property
    def _caller_handles_sigterm(self) -> bool:
        return callable(self._previous_handlers[signal.SIGTERM])

    def __enter__(self) -> "DeferredSignals":
        # Python lets only the main thread set handlers.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # `None` stands for a handler that native code has set, which Python could not put back.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._handle)
            if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
                suspend = suspend_with(lambda: self.ranks)
                self._previous_handlers[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, suspend)
            for number in USER_SIGNALS:
                self._previous_handlers[number] = replace_handler(number, self._handle_user_signal)
        return self

    def _handle_user_signal(self, number: int, frame: FrameType | None) -> None:
        self._user_signals.append(number)
        self.has_had_sigusr1 |= number == signal.SIGUSR1
        if callable(handler := self._previous_handlers[number]):
            handler(number, frame)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._interrupts += 1
        else:
            self._terminations += 1
        if self._raises_at_once and self.any_fatal:
            self._raises_at_once = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a fatal signal raise at once. This is for a long wait in which nothing would forward it."""
        self._raises_at_once = True
        try:
            yield
        finally:
            self._raises_at_once = False

    def forget_user_signals(self) -> None:
        """Before a restart. New ranks have no handlers yet, and would die of what was meant for the old ones."""
        self._user_signals.clear()

    def forward(self, ranks: SignalTarget) -> None:
        """Pass on the signals that have come since the last call. A second Ctrl-C kills the ranks."""
        while self._user_signals:
            number = self._user_signals.popleft()
            # A script that has set itself up to survive the signal must not lose the ranks that have no handler.
            ranks.pass_on(number, only_if_handled=self._previous_handlers[number] != signal.SIG_DFL)
        old_interrupts, old_terminations = self._forwarded
        interrupts, terminations = self._forwarded = self._interrupts, self._terminations
        if interrupts > old_interrupts:
            if not old_interrupts:
                ranks.interrupt()
            if interrupts > 1:
                ranks.interrupt_again()
        if terminations > old_terminations:
            # A caller that handles SIGTERM itself means to live on, so the ranks may take their time.
            ranks.terminate(math.inf if self._caller_handles_sigterm else self._grace)
        # Ranks that call `should_stop` end by themselves, and the caller then gets their result.
        if terminations > self._withdrawn and not self._caller_handles_sigterm and ranks.withdraw_termination():
            self._withdrawn = terminations

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            restore_handler(number, handler)
        self.ranks = None
        if self._terminations > self._withdrawn:
            signal.raise_signal(signal.SIGTERM)
            if not self._caller_handles_sigterm:
                # This is reached only by process 1 of a container, which the default action does not end.
                raise Terminated
        if self._interrupts:
            handler = self._previous_handlers[signal.SIGINT]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(signal.SIGINT, None)
            raise KeyboardInterrupt from None
