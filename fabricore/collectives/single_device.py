"""The collective of one process."""

from typing import Any

from typing_extensions import Self

from fabricore.collectives.collective import Collective
from fabricore.collectives.communicator import Communicator


class SingleDeviceCollective(Collective):
    """A world of one, with no torch group. It checks, fills and copies exactly as the others do.

    Example:
        ```python
        assert SingleDeviceCollective().all_reduce(torch.ones(1)) == 1
        ```
    """

    def __init__(self) -> None:
        self._solo: Communicator | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A communicator holds a lock, so a copy makes its own."""
        return {**vars(self), "_solo": None}

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def is_initialized(cls) -> bool:
        return True

    @classmethod
    def init_group(cls, **kwargs: Any) -> None:
        """There is nothing to make."""

    @classmethod
    def new_group(cls, **kwargs: Any) -> Any:
        ranks = kwargs.get("ranks")
        if ranks is not None and list(ranks) != [0]:
            raise ValueError(f"ranks={list(ranks)} does not fit a world of one process, whose only rank is 0.")
        return object()

    @classmethod
    def destroy_group(cls, group: Any) -> None:
        """There is nothing to destroy."""

    def setup(self, main_address: str | None = None, main_port: str | int | None = None, **kwargs: Any) -> Self:
        return self

    def create_group(self, **kwargs: Any) -> Self:
        self.new_group(**kwargs)
        return self

    def teardown(self) -> Self:
        self._solo = None
        return self

    @property
    def group(self) -> None:
        return None

    @property
    def ranks(self) -> tuple[int, ...]:
        return (0,)

    @property
    def rank(self) -> int:
        return 0

    def _communicator_if_member(self) -> Communicator:
        if self._solo is None:
            self._solo = Communicator.solo()
        return self._solo
