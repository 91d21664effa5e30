"""Sending some of the caller's values to their places in a rank's modules."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch

from fabricore._utils.text import name_error
from fabricore.errors import UnpicklableArgumentError
from fabricore.launch.inherit.hooks import Hooks
from fabricore.launch.inherit.values import (
    Node,
    Path,
    Snapshot,
    home_of,
    identity,
    look_up,
    name_path,
    node_at,
    unwrapped,
)
from fabricore.launch.installed import contents_of, is_users
from fabricore.serialization.pickler import Packer, Unpacker, split_bytes

ADVICE = (
    'Make the change inside the launched function, or pass a strategy with start_method="popen", which runs the '
    'script again on each rank, or use strategy="ddp_fork".'
)
# A function or class that a patch has taken the place of: that place, and its `identity`.
Original = tuple[Path, str]

_LRU_CACHE = type(functools.lru_cache(len))


@dataclass(frozen=True)
class Changes:
    """What a rank is to change."""

    # The places that get the `values`, each with whether a container there is to be filled and not replaced.
    assigned: dict[Path, bool]
    # Those values, and torch's global hooks.
    values: bytes
    deleted: list[Path]
    # Places that get the very object of another place.
    aliases: dict[Path, Path]

    @classmethod
    def capture(
        cls,
        paths: Collection[Path],
        ours: Snapshot,
        theirs: Node,
        patches: Mapping[Path, str],
        originals: dict[str, Path],
        job: Packer | None,
        hooks: Hooks,
    ) -> "Changes":
        """Pickle the caller's values. Raises `UnpicklableArgumentError`, which names one that cannot be.

        Args:
            paths: Where the rank is to get the values of `ours`.
            ours: The caller's snapshot.
            theirs: The same of the rank's.
            patches: Further places, in libraries, each with the `identity` of what the rank has there.
            originals: By `identity`, the places of what earlier changes have replaced. These changes are added.
            job: What has pickled the job, if the rank has that. An object that is part of both stays one object.
            hooks: Those that the rank is to register. They may hold objects of the job and the modules too.
        """
        changed = {*paths, *patches}
        aliases = {
            path: first
            for path, first in ours.aliases.items()
            if node_at(ours.root, first) and node_at(ours.root, path) and (path in changed or _is_below(first, changed))
        }
        deleted = [path for path in paths if node_at(ours.root, path) is None]
        rivals = {path: node_at(theirs, path) for path in paths if path not in aliases and path not in deleted}
        assigned = {path: rival is not None and rival.alias is None for path, rival in rivals.items()}
        assigned |= dict.fromkeys(patches, False)
        for path, rival in rivals.items():
            if rival is not None and not rival.text and rival.kind != getattr(node_at(ours.root, path), "kind", None):
                originals.setdefault(rival.kind, path)
        originals.update((summary, path) for path, summary in patches.items())

        def pickled(places: Collection[Path], hooks: Hooks) -> bytes:
            packer = _ChangePacker(changed, ours, theirs, originals, job)
            return packer.pack(([look_up(path) for path in places], hooks)).to_bytes()

        with contextlib.suppress(Exception):
            return cls(assigned, pickled(assigned, hooks), deleted, aliases)
        for path in list(assigned):
            try:
                pickled([path], {})
            except Exception as error:
                if path in patches or not _is_in_librarys_table(path, theirs):
                    raise _cannot_send([path], f"it cannot be pickled ({name_error(error)})") from error
                del assigned[path]
        for key, call in hooks.items():
            try:
                pickled([], {key: call})
            except Exception as error:
                raise UnpicklableArgumentError(
                    f"The caller has passed {call.args[0]!r} to torch's `{call.func.__name__}`, but it cannot be "
                    f"pickled ({name_error(error)}). {ADVICE}"
                ) from error
        return cls(assigned, pickled(assigned, hooks), deleted, aliases)

    def apply(
        self, device: torch.device, originals: dict[Original, Any], job: Unpacker | None, is_strict: bool
    ) -> Hooks:
        """Put the values in place, once all are unpickled. Returns the hooks.

        Args:
            device: For tensors that were on an accelerator.
            originals: What earlier changes have replaced in this process. These changes are added.
            job: What has unpickled the job.
            is_strict: Whether this process is known to lack the values, so that finding one in place is a fault.
        """
        before = {path: _value_or_none(path) for path in self.assigned}
        originals.update(((path, identity(old)), old) for path, old in before.items() if callable(unwrapped(old)))
        try:
            values, hooks = _ChangeUnpacker(self.values, device, originals, job).load()
            for (path, is_filled), value in zip(self.assigned.items(), values, strict=True):
                if is_strict and callable(value) and value is before[path]:
                    raise _cannot_send([path], "it is pickled by a name, which on a rank leads to the original")
                _assign(path, value, is_filled)
            for path, first in self.aliases.items():
                _assign(path, look_up(first), is_filled=False)
            for path in self.deleted:
                _delete(path)
            return dict(hooks)
        except UnpicklableArgumentError:
            raise
        except Exception as error:
            raise _cannot_send(self.assigned, f"a rank cannot take that over ({name_error(error)})") from error


def _cannot_send(paths: Collection[Path], reason: str) -> UnpicklableArgumentError:
    names = ", ".join(map(name_path, list(paths)[:10]))
    return UnpicklableArgumentError(f"The caller has changed {names} since the import, but {reason}. {ADVICE}")


def _is_in_librarys_table(path: Path, theirs: Node) -> bool:
    """Whether this is, or is inside, a container that an installed module holds and the user's has only imported.

    Such a table may differ without any change by the user: the library's other modules add to it as they are imported,
    or it is filled from a set of strings, whose order is one in the caller and another in all forks of the fork server.
    """
    tables = set()
    for place in (path[:length] for length in range(2, len(path) + 1)):
        value, rival = look_up(place), node_at(theirs, place)
        if isinstance(value, dict | list | set) and rival is not None and type(value).__name__ in rival.kind:
            tables.add(id(value))
    return any(
        name != "__main__" and not is_users(name) and not tables.isdisjoint(map(id, list(contents_of(module).values())))
        for name, module in sys.modules.copy().items()
    )


def _is_below(path: Path, others: Collection[Path]) -> bool:
    return any(path[:length] in others for length in range(1, len(path) + 1))


class _ChangePacker(Packer):
    """Pickles as references the objects that the rank has its own of: in its modules, or in its copy of the job."""

    def __init__(
        self, changed: set[Path], ours: Snapshot, theirs: Node, originals: dict[str, Path], job: Packer | None
    ) -> None:
        super().__init__(defining=True)
        self._changed, self._ours, self._theirs, self._originals = changed, ours, theirs, originals
        self._in_job = {} if job is None else job.positions()
        if job is not None:
            # The script's functions share their globals, as they do in the caller.
            self.globals_ref = job.globals_ref

    def is_patch(self, function: FunctionType) -> bool:
        return home_of(function) in self._changed or super().is_patch(function)

    def persistent_id(self, obj: Any) -> tuple[Path, str | None] | int | None:
        """A place, with the `identity` of the original if that is meant, or else a position in the job."""
        place = self._ours.places.get(id(obj))
        if place and not _is_below(place, self._changed) and node_at(self._theirs, place):
            return place, None
        # A wrapper holds the function whose place it has taken, and the end of a patch puts that back.
        if callable(obj) and type(obj) is not staticmethod and not (name := identity(obj)).endswith(" "):
            for original in (name, f"staticmethod of {name}", f"classmethod of {name}"):
                if original in self._originals:
                    return self._originals[original], original
            if type(obj) is FunctionType and home_of(obj) in self._changed:
                return None
        return self._in_job.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _LRU_CACHE and home_of(obj) in (None, *self._changed):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _ChangeUnpacker(Unpacker):
    def __init__(self, data: bytes, device: torch.device, originals: dict[Original, Any], job: Unpacker | None) -> None:
        super().__init__(*split_bytes(data), device)
        self._originals = originals
        self._in_job = {} if job is None else job.memo.copy()

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, int):
            return self._in_job[reference]
        value = self._originals[reference] if reference in self._originals else look_up(reference[0])
        return value.__func__ if type(value) in (staticmethod, classmethod) else value


def keeping(paths: Collection[Path]) -> Callable[[], None]:
    """Returns a function that gives these places the values, and their containers the items, that they have now."""
    values = {path: value for path in paths if (value := _value_or_none(path)) is not None}
    items = {path: value.copy() for path, value in values.items() if type(value) in (list, dict, set)}

    def restore() -> None:
        for path, value in values.items():
            with contextlib.suppress(LookupError):
                _assign(path, value, is_filled=False)
                _assign(path, items.get(path, value), is_filled=path in items)

    return restore


def _value_or_none(path: Path) -> Any:
    with contextlib.suppress(LookupError, ValueError):
        return look_up(path)
    return None


def _assign(path: Path, value: Any, is_filled: bool) -> None:
    owner, step, old = look_up(path[:-1]), path[-1], _value_or_none(path)
    if is_filled and type(old) is type(value) and type(old) in (list, dict, set):
        # Others may hold this container, such as a default argument or an object of a library's.
        contents = value.copy()
        old.clear()
        (old.extend if type(old) is list else old.update)(contents)
    elif not isinstance(step, str):
        owner[step[0]] = value
    elif isinstance(owner, type):
        type.__setattr__(owner, step, value)
    elif isinstance(owner, FunctionType | CellType | ModuleType):
        setattr(owner, step, value)
    else:
        # This passes by a `__setattr__` that refuses, as that of a frozen dataclass does.
        vars(owner)[step] = value


def _delete(path: Path) -> None:
    owner, step = look_up(path[:-1]), path[-1]
    with contextlib.suppress(LookupError, AttributeError):
        if not isinstance(step, str):
            del owner[step[0]]
        elif isinstance(owner, type):
            type.__delattr__(owner, step)
        else:
            del vars(owner)[step]
