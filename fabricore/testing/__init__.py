"""Testing code that uses fabricore. The `distributed` marker comes with the pytest plugin, and needs no import."""

from typing import TYPE_CHECKING

from fabricore.testing.leaks import assert_no_leaks

if TYPE_CHECKING:
    from fabricore.testing.compare.verdict import assert_same_as_one_process

__all__ = ["assert_no_leaks", "assert_same_as_one_process"]


def __getattr__(name: str) -> object:
    # It needs torch, which the pytest plugin must load without.
    if name == "assert_same_as_one_process":
        from fabricore.testing.compare.verdict import assert_same_as_one_process

        return assert_same_as_one_process
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
