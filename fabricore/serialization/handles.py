"""The handles of torch's global hooks. torch would pickle one with a copy of all hooks, which it then removes from."""

from typing import Any

from torch.utils.hooks import RemovableHandle

from fabricore._utils.torch_compat import global_hooks

# On a rank: its handles of the caller's hooks, by the caller's ids. It is per process on purpose, as the hooks are.
received: dict[int, RemovableHandle] = {}


def is_loose_handle(value: Any) -> bool:
    """Whether it is a handle whose hook belongs to no module or optimizer: a global one, or one that is removed."""
    if type(value) is not RemovableHandle:
        return False
    return value.id not in (value.hooks_dict_ref() or ()) or value.id in global_hooks()


class CallersHandle(RemovableHandle):
    """What such a handle is on a rank."""

    def __init__(self, key: int) -> None:
        self.id = key

    def __reduce__(self) -> tuple[Any, ...]:
        return CallersHandle, (self.id,)

    def remove(self) -> None:
        if self.id in received:
            received[self.id].remove()
