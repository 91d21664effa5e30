"""What a launch runs, and how one rank of a world that spans callers runs it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fabricore._utils.stack import site_of
from fabricore.collectives.collective import Collective
from fabricore.collectives.groups import resolve_communicator
from fabricore.collectives.world import World
from fabricore.control.events import root_cause
from fabricore.control.fingerprint import SAME_ORDER, Call
from fabricore.launch.config import Settings
from fabricore.launch.console import debugger
from fabricore.launch.failures import is_connection_error

_FINISHED = f"A rank in `return` has finished the launched function while the others wait for it.\n{SAME_ORDER}"


class MembersContext(Protocol):
    has_set_up: bool

    @property
    def is_joined(self) -> bool: ...


class Member(Protocol):
    """What a launcher needs of a strategy."""

    start_method: str

    @property
    def runs_in_one_process(self) -> bool: ...

    @property
    def settings(self) -> Settings: ...

    @property
    def context(self) -> MembersContext: ...

    @property
    def collective(self) -> Collective: ...

    def setup_environment(self) -> None: ...

    def recover(self) -> None: ...

    def teardown(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """One call of `launch(fn)`. It is pickled whole and sent to every rank, where `member` joins the world."""

    member: Member
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    # Whether every rank's result is wanted, or only that of rank 0.
    all_results: bool
    # Runs on each rank around the function, which it gets without arguments. The `Fabric` uses it for its own steps.
    around: Callable[[Callable[[], Any]], Any]
    # Takes each rank out of the world, if this job has brought it in.
    leave: Callable[[], None]

    def check(self) -> None:
        """Raise in the caller, before any rank starts, if the function cannot be called with these arguments."""
        if not callable(self.function):
            raise TypeError(
                f"launch needs a function, not {type(self.function).__name__}. "
                "Write `launch(fn, x)`, not `launch(fn(x))`."
            )
        name = getattr(self.function, "__qualname__", repr(self.function))
        if inspect.iscoroutinefunction(self.function) or inspect.isgeneratorfunction(self.function):
            raise TypeError(f"Calling {name} would not run its body. Launch a plain function that drives it.")
        try:
            signature = inspect.signature(self.function, follow_wrapped=False)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise TypeError(
                f"{name}{signature} cannot be launched: {error}. It is called with the `fabric` first and then the "
                f"other arguments of `launch`, as in `def {name.rpartition('.')[2]}(fabric, ...)`."
            ) from None

    def call(self) -> Any:
        try:
            return self.around(functools.partial(self.function, *self.args, **self.kwargs))
        except Exception as error:
            if debugger.wants_post_mortem():
                debugger.post_mortem(error)
            raise

    def share(self, result: Any) -> list[Any]:
        """Give the wanted results to every rank."""
        communicator = resolve_communicator(self.member.collective)
        if (world := World.current()) is not None:
            world.announce_subgroups_finished(communicator)
        call = Call("return", "launch_all" if self.all_results else "launch", order_hint=_FINISHED)
        if self.all_results:
            return communicator.all_gather_object(call, result)
        return [communicator.broadcast_object(call, result, root=0)]

    def on_any_rank(self, flag: bool) -> bool:
        """After `share`: whether any rank passes a true flag."""
        communicator = resolve_communicator(self.member.collective)
        return any(communicator.all_gather_inline(Call("return"), b"1" if flag else b""))


def explain(error: BaseException) -> BaseException:
    """The failure on another rank that lies behind `error`, or else `error` itself."""
    world = World.current()
    if world is not None and is_connection_error(error):
        error = world.recent_failure(site_of(error)) or error
    return root_cause(error)
