"""Reading an order, and getting back to a place in it.

A sampler, a stream and a loader with its own `__iter__` are all read in this way, in blocks. A block has the size that
a step had when the epoch began. It keeps that size after a resume, because random numbers are dealt out by block.

There are two ways back to a place. A source that has a state is put back to a little before the place, and any other
to its start. From there it is read again, which for a sampler loads no data. A checksum then shows whether it has given
the same as before. If a state fails that test, as one does that leaves out a shuffle buffer, the start is tried too.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from fabricore.data.checksums import checksum
from fabricore.data.position import Anchor, Frozen, Place
from fabricore.data.randomness import Draws
from fabricore.errors import UsageError

_PROOF_ITEMS = 2  # An anchor lies at least so far before its place. One item may come out right by chance.
_STATE_BYTES_PER_BLOCK = 2048  # A larger state is taken less often, so that it costs each block about the same.
_FIRST_ITEMS = 32  # So many of an epoch's first samples all go into the checksum, and after them a few of each block.

SKIP_THE_REST = "To skip the rest of the saved epoch, set `loader.epoch += 1` after the load."


class Source:
    """What a `Reader` reads."""

    name = "The source"
    # The advice for a source that does not give the same when it is read again.
    cure = "Derive its random choices from a fixed seed and `set_epoch`, or from the global generators."
    has_state = False
    # False if the user has asked for reading again.
    accepts_state = True
    # Whether the source is known to draw no more random numbers in this epoch.
    has_drawn_all = False

    def open(self) -> tuple[list[Any], Iterator[Any]]:
        """The first items, if they had to be read for this, and an iterator of the rest."""
        raise NotImplementedError

    def checksum(self, block: list[Any], behind: int, start: int) -> int:
        """`behind` items come before the block. Reading every sample would cost more than collating a small one."""
        for item in block[: _FIRST_ITEMS - behind] if behind < _FIRST_ITEMS else ():
            start = checksum(item, start)
        if self.has_state and len(block) > 1:
            start = checksum(block[0], start)
        return checksum(block[-1], start)

    def state(self) -> Any:
        """Called only with `has_state`."""

    def generators(self) -> dict[str, Any]:
        """The states of the source's own random generators."""
        return {}

    def start(self) -> Anchor:
        """What `go_to` needs to come back to the present, before `open`."""
        return Anchor(state=freeze(self.state) if self.has_state else None, generators=self.generators())

    def go_to(self, anchor: Anchor) -> None:
        """Make the next `open` start at `anchor`."""


def open_with_first(iterate: Callable[[], Iterator[Any]], may_be_spent: bool) -> tuple[list[Any], Iterator[Any]]:
    """A `Source.open` that reads the first item. Set `may_be_spent` if a state from between two epochs was loaded.

    Some sources save "the end of epoch 3" and others "the start of epoch 4". The first kind yields nothing after a
    load, so begin the next epoch when the first item does not come.
    """
    for _ in range(1 + may_be_spent):
        iterator = iterate()
        with contextlib.suppress(StopIteration):
            return [next(iterator)], iterator
    return [], iter(())


def freeze(get_state: Callable[[], Any]) -> Frozen | None:
    """A state that cannot be had must not stop a run that never asked for it. The source is then read again."""
    with contextlib.suppress(Exception):
        return Frozen(get_state())
    return None


class Reader:
    """Hands out the items of one epoch of a source.

    Args:
        source: What to read.
        draws: Runs each block's reading.
        block_size: The number of items in a block.
        saved: The place to go on from.
        collate: Called on each block as a part of reading it. `collated` is the result for the last one.
    """

    def __init__(
        self,
        source: Source,
        draws: Draws,
        block_size: int,
        saved: Place,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self._source, self._draws, self._block_size, self._collate = source, draws, block_size, collate
        self._first_call = draws.calls
        self._saved: Place | None = saved
        self.start = saved.start or source.start()._replace(random=draws.mark())
        self._collated_blocks = saved.collated
        self._collates_on = False
        self.collated: Any = None
        self._reset(Anchor())

    def _reset(self, anchor: Anchor) -> None:
        self._iterator: Iterator[Any] | None = None
        self._head: list[Any] = []
        self.has_ended = False
        # What has been read and not yet taken, and for each block of that the place at its end.
        self._items: list[Any] = []
        self._ends: collections.deque[tuple[int, int, int]] = collections.deque()
        self._read = self._end = anchor.items, anchor.blocks, anchor.checksum
        self.taken = anchor.items
        self._anchors = collections.deque([anchor])
        self._next_anchor = anchor.blocks + 1

    def collate_blocks(self) -> bool:
        """From now on collate each block, if every one so far was and the next step is the next block."""
        self.resume()
        self._collates_on = not self._items and self._collated_blocks >= self._read[1]
        return self._collates_on

    def peek(self, count: int) -> list[Any]:
        """The next `count` items, or all that are left."""
        if self._saved is not None:
            self.resume()
        while len(self._items) < count and not self.has_ended:
            self._read_block()
        return self._items[:count]

    def take(self, count: int) -> list[Any]:
        """As many items as `peek` has shown, or fewer."""
        items, self._items = self._items[:count], self._items[count:]
        self.taken += len(items)
        while self._end[0] < self.taken:
            self._end = self._ends.popleft()
        anchors = self._anchors
        while len(anchors) > 1 and anchors[1].items <= self.taken - _PROOF_ITEMS:
            anchors.popleft()
        return items

    @property
    def blocks(self) -> int:
        return self._end[1]

    @property
    def checksum(self) -> int:
        return self._end[2]

    def place(self) -> Place:
        """After the items that were taken."""
        if self._saved is not None:
            return self._saved._replace(start=self.start)
        anchor = self._anchors[0] if self._anchors[0].state is not None else None
        has_ended = self.has_ended and anchor is not None and anchor.items == self.taken
        return Place(self.taken, self._end[1], self._end[2], self.start, anchor, self._collated_blocks, has_ended)

    def _read_block(self) -> None:
        items, blocks, total = self._read
        is_due = self._source.has_state and blocks >= self._next_anchor and not self._head
        if is_due and (state := freeze(self._source.state)) is not None:
            self._anchors.append(Anchor(items, blocks, total, state, self._draws.mark(), self._source.generators()))
            self._next_anchor = blocks + 1 + len(state.pickled) // _STATE_BYTES_PER_BLOCK
        if self._source.has_drawn_all:
            self._fill()
        else:
            self._draws.call(self._fill)

    def _fill(self) -> None:
        if self._iterator is None:
            self._head, self._iterator = self._source.open()
        iterator, block, self._head = self._iterator, self._head[: self._block_size], self._head[self._block_size :]
        # Not `islice`, which calls `__iter__` again and so rewinds a dataset that is its own iterator.
        block += map(next, itertools.repeat(iterator, self._block_size - len(block)))
        self.has_ended = len(block) < self._block_size
        if not block:
            return
        items, blocks, total = self._read
        self._read = items + len(block), blocks + 1, self._source.checksum(block, items, total)
        self._items += block
        self._ends.append(self._read)
        if self._collate is not None and (self._collates_on or blocks < self._collated_blocks):
            self._collated_blocks = max(self._collated_blocks, blocks + 1)
            try:
                self.collated = self._collate(block)
            except Exception:
                # Like torch's iterator, the next call goes on with the next batch.
                self.take(len(self._items))
                raise

    # Getting back to a place

    def resume(self) -> None:
        """Go to the saved place now. Otherwise the first `peek` does."""
        if (saved := self._saved) is None:
            return
        anchors = [saved.start]
        if saved.anchor is not None and saved.anchor.items and self._source.accepts_state:
            anchors.insert(0, saved.anchor)
        if saved.start is not None and saved.start.state is not None:
            # A state from the start may hold where an earlier, unfinished epoch had stopped.
            anchors.append(saved.start._replace(state=None))
        if not any(self._read_again(anchor, saved) for anchor in anchors):
            raise self.does_not_repeat()
        self._saved = None

    def does_not_repeat(self) -> UsageError:
        return UsageError(
            f"{self._source.name} does not repeat what it gave before the checkpoint, in the same order, so the "
            f"samples that are left of the epoch are not known. {self._source.cure} {SKIP_THE_REST}"
        )

    def _read_again(self, anchor: Anchor | None, saved: Place) -> bool:
        """Whether reading from `anchor` leads to the saved place. Without one, the source is at its start."""
        if anchor is not None:
            if anchor.items and saved.start is not None:
                self._source.go_to(saved.start)
            self._source.go_to(anchor)
            self._draws.seek(self._first_call + anchor.blocks, anchor.random)
        self._reset(anchor or Anchor())
        self.has_ended = saved.has_ended and anchor is saved.anchor
        while self.taken < saved.items and (self._items or not self.has_ended):
            if not self._items:
                self._read_block()
            self.take(saved.items - self.taken)
        return saved.checksum is None or (self.taken, self._end[2]) == (saved.items, saved.checksum)
