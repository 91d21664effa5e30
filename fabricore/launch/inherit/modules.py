"""Giving the ranks what the caller has changed in modules, which they import afresh.

Whenever a rank has imported some, it describes its values to the caller. Where the caller has others, a third value
decides: that of a fresh import in the caller's environment.

- If the caller's value is that of the fresh import, the rank's differs for a reason of its own, such as RANK or an
  edit of the file. The rank keeps it.
- If two fresh imports differ from each other, the value belongs to a process, as a process id does. The rank keeps it.
- Otherwise the caller has changed it, and it is sent.
"""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fabricore.errors import FabricoreError, UnpicklableArgumentError
from fabricore.launch.console.messages import connect
from fabricore.launch.forkserver import preload
from fabricore.launch.forkserver.messages import receive, send
from fabricore.launch.imports import ImportWatcher
from fabricore.launch.inherit import libraries
from fabricore.launch.inherit.changes import ADVICE, Changes, Original, keeping
from fabricore.launch.inherit.fresh import FreshImport, record_version, versions
from fabricore.launch.inherit.hooks import Hooks, RanksHooks, undoing_new_hooks, users_hooks
from fabricore.launch.inherit.libraries import Suspect
from fabricore.launch.inherit.process import ProcessEnv
from fabricore.launch.inherit.values import Node, Path, Scope, Snapshot, differences, name_path, node_at
from fabricore.launch.installed import contents_of, file_of, is_users
from fabricore.serialization.pickler import Packer, Unpacker

# Whether the caller has changed a value, by a hash of the place, the caller's value and, if that matters, the rank's.
# It is per process on purpose: it spares later launches the fresh imports.
_verdicts: dict[int, bool] = {}


@dataclass(frozen=True)
class Survey:
    """The caller's modules that a rank has to ask about, if it imports them."""

    # The file of each of the user's.
    users: dict[str, str]
    # As in `libraries.Search`.
    suspects: dict[str, bytes]
    makers: set[str]
    # The modules that the caller is still importing. On a rank, such an import would launch again.
    unfinished: set[str]
    # The ids of the caller's global hooks.
    hooks: list[int]


@dataclass(frozen=True)
class Question:
    """From a rank to the caller's console, which answers with `Changes` or an error."""

    scope: Scope
    values: Node
    # The places in libraries at which the rank has another function or class than the caller, with its summary.
    patches: dict[Path, str]
    # All of the user's modules that the rank has, in the order in which their imports began.
    imported: list[str]
    has_job: bool
    # The ids of the hooks that the rank lacks.
    hooks: list[int]


class CallersModules:
    """The caller's side, for one set of ranks.

    Attributes:
        job: What has pickled the job that the ranks are running.
    """

    def __init__(self, prepare: Callable[[], None] | None) -> None:
        self.job: Packer | None = None
        self._prepare = prepare
        self._searches: dict[str, libraries.Search] = {}
        self._module_count = 0
        self._hooks: Hooks = {}
        # All three are by scope: the caller's values in this run, those that the ranks were last given, and what
        # fresh imports have answered.
        self._current: dict[str, Snapshot] = {}
        self._given: dict[str, Snapshot] = {}
        self._fresh: dict[str, list[Node | str]] = {}
        self._given_before: dict[str, Snapshot] = {}
        self._originals: dict[str, Path] = {}

    def capture(self) -> Survey:
        self._searches = searches = libraries.search_all()
        suspects = {name: search.suspects for name, search in searches.items() if search.suspects}
        makers = set[str]().union(*(searches[name].makers for name in suspects))
        return self._survey([name for name, search in searches.items() if search.is_users], suspects, makers)

    def _survey(self, users: list[str], suspects: dict[str, bytes], makers: set[str]) -> Survey:
        self._module_count, self._hooks = len(sys.modules), users_hooks()
        for name in users:
            record_version(name)
        unfinished = {name for name in users if getattr(versions[name].spec, "_initializing", False)}
        return Survey({name: versions[name].file for name in users}, suspects, makers, unfinished, list(self._hooks))

    def acquit(self, modules: set[str]) -> None:
        """A rank has found all suspects of these libraries in its own, before it ran any of the user's code."""
        for name in modules:
            self._searches[name].suspects = b""

    def capture_news(self) -> tuple[Survey | None, list[Changes]]:
        """For a later run of lasting ranks: the user's modules if there are new ones, and what has changed in them."""
        self._current, self._fresh = {}, {}
        changes, given = [], dict(self._given)
        for key, old in self._given.items():
            if not old.watch.is_unchanged():
                new = given[key] = Snapshot({name: keys for name, keys in old.scope.items() if name in sys.modules})
                if paths := [path for path in differences(new.root, old.root) if len(path) > 1]:
                    changes.append(Changes.capture(paths, new, old.root, {}, self._originals, self.job, {}))
        self._given_before, self._given = self._given, given
        has_news = len(sys.modules) != self._module_count or users_hooks().keys() != self._hooks.keys()
        return self._survey(list(filter(is_users, list(sys.modules))), {}, set()) if has_news else None, changes

    def repeat_news(self) -> None:
        """A rank has failed before it took the last news over, so the next ones must tell it again."""
        self._given |= self._given_before

    def answer(self, question: Question) -> Changes | FabricoreError | FreshImport:
        """A `FreshImport` is no answer yet. Run it, pass its result to `add_fresh`, and ask again."""
        key = repr(question.scope)
        ours = self._current[key] = self._current.get(key) or Snapshot(question.scope)
        self._given.setdefault(key, ours)
        fresh, changed = self._fresh.get(key, []), []
        paths = list(differences(ours.root, question.values))
        for path in self._without_edits(paths, ours.root, question.values):
            if (verdict := self._is_changed(path, ours.root, question.values, fresh)) is not None:
                changed += [path] if verdict else []
            elif fresh and isinstance(fresh[-1], str):
                return UnpicklableArgumentError(
                    f"{name_path(path)} differs between the caller and a rank. Whether the caller has changed it "
                    f"cannot be told, because a further import of its module has failed ({fresh[-1]}). {ADVICE}"
                )
            else:
                modules = {name: (versions[name].file, versions[name].code) for name in question.imported}
                return FreshImport(ProcessEnv.capture(), self._prepare, modules, question.scope)
        try:
            job = self.job if question.has_job else None
            hooks = {key: call for key, call in self._hooks.items() if key in question.hooks}
            return Changes.capture(changed, ours, question.values, question.patches, self._originals, job, hooks)
        except UnpicklableArgumentError as error:
            return error

    def add_fresh(self, scope: Scope, values: Node | str) -> None:
        self._fresh.setdefault(repr(scope), []).append(values)

    def _without_edits(self, paths: list[Path], ours: Node, theirs: Node) -> list[Path]:
        """Where an edited module's old source is gone, its new values stand, also in the modules that import them."""

        def values(path: Path) -> str:
            return repr((path[-1], node_at(ours, path), node_at(theirs, path)))

        lost = [path for path in paths if path[0] in versions and versions[str(path[0])].original is None]
        edits = {values(path) for path in lost if not _is_from_the_caller(node_at(ours, path))}
        return [path for path in paths if values(path) not in edits] if edits else paths

    def _is_changed(self, path: Path, ours: Node, theirs: Node, fresh: list[Node | str]) -> bool | None:
        """`None` if it takes one more fresh import to tell."""
        mine, rival = node_at(ours, path), node_at(theirs, path)
        if _is_from_the_caller(mine):
            return True
        version = versions.get(str(path[0]))
        of_caller = hash((path, repr(mine), version and (version.file, version.original)))
        of_both = hash((of_caller, repr(rival)))
        first, second, *_ = *([node_at(each, path)] for each in fresh if isinstance(each, Node)), None, None
        if first is not None and not any(differences(mine, first[0], path)):
            _verdicts[of_both] = False
        elif first == [rival]:
            _verdicts[of_both] = True
        elif first is not None and second is not None:
            if first != second and mine is not None and first[0] is not None and mine.kind == first[0].kind:
                _verdicts[of_caller] = False
            else:
                _verdicts[of_both] = True
        return _verdicts.get(of_both, _verdicts.get(of_caller))


def _is_from_the_caller(node: Node | None) -> bool:
    """No import could have made a mock, or what the script defines. A rank's hooks are the caller's too."""
    return node is not None and (node.kind in ("mock", "handle") or node.kind.startswith("__main__."))


class RanksModules:
    """A rank's side. It asks the caller at the end of each outermost import, when modules have stopped changing others.

    Attributes:
        job: What has unpickled the job that this rank is running.
    """

    def __init__(self, watcher: ImportWatcher, device: torch.device, console: str) -> None:
        self.job: Unpacker | None = None
        self._watcher, self._device, self._console = watcher, device, console
        self._originals: dict[Original, Any] = {}
        self._users: dict[str, str] = {}
        self._suspects: dict[str, bytes] = {}
        self._unfinished = {"__main__"}
        self._imported: dict[str, None] = {}
        # The places that have got the caller's values.
        self._given: set[Path] = set()
        self._hooks = RanksHooks()
        watcher.offer(preload.packages_aside(), preload.take_aside)

    def add(self, survey: Survey) -> None:
        """Call this inside the watcher's `held` block."""
        new = survey.users.keys() - self._users.keys()
        self._users |= survey.users
        self._suspects |= survey.suspects
        self._unfinished |= survey.unfinished
        # A difference of sets would go through all modules' names, and so copy their pages in this fork.
        for name in [name for name in new if name not in sys.modules]:
            self._keep_given_past_import(name)
        self._watcher.after_outermost({*new, *survey.makers}, self.catch_up)
        self._watcher.add_pending([name for name in (*sorted(new), *survey.suspects) if name in sys.modules])
        self._hooks.expect(survey.hooks)
        if self._hooks.missing():
            # They are asked for even if the job imports none of the user's modules.
            self._watcher.add_pending(["__main__"])

    def _keep_given_past_import(self, name: str) -> None:
        """The caller's values and hooks hold what its import of this module did, such as adding to a registry."""
        restore: list[Callable[[], None]] = []

        def after() -> None:
            while restore:
                restore.pop()()

        self._watcher.around_import(name, lambda: restore.extend([keeping(self._given), undoing_new_hooks()]), after)

    def unpatched_libraries(self) -> list[str]:
        """Those whose suspects are all here too. Call it before any of the user's code has run in this process."""
        with preload.looking_at(self._suspects):
            found = [name for name in self._suspects if name in sys.modules and not self._differing(name)]
        for name in found:
            del self._suspects[name]
        return found

    def apply(self, changes: Changes) -> None:
        """Take over what the caller has changed between two runs."""
        paths = (*changes.assigned, *changes.deleted, *changes.aliases)
        for name in {str(path[0]) for path in paths}:
            importlib.import_module(name)
        # The rank may have them from the same edit that the caller has reloaded.
        changes.apply(self._device, self._originals, self.job, is_strict=False)
        self._given.update(changes.assigned)

    def catch_up(self, names: list[str]) -> None:
        """Ask about these modules, which have just been imported or run again."""
        users = [name for name in names if name in self._users and file_of(sys.modules.get(name)) == self._users[name]]
        self._imported |= dict.fromkeys(users)
        self._originals = {
            original: value for original, value in self._originals.items() if original[0][0] not in users
        }
        scope: dict[str, list[str] | None] = dict.fromkeys(users)
        patches, hooks = {}, self._hooks.missing()
        for name in names:
            for suspect in self._differing(name):
                # If the patch was made by importing the module that it comes from, the rank can make it the same way.
                if suspect.origin is not None and suspect.origin not in self._unfinished:
                    with contextlib.suppress(Exception):
                        importlib.import_module(suspect.origin)
                if suspect.origin is None:
                    scope[name] = [*(scope.get(name) or ()), str(suspect.path[1])]
                elif (rival := suspect.rival()) is not None:
                    patches[suspect.path] = rival
        # Without a console, this is a descendant of a launch that is over.
        if (scope or patches or hooks) and (connection := connect(self._console)) is not None:
            with connection:
                values = Snapshot(scope).root
                send(connection, Question(scope, values, patches, list(self._imported), bool(self.job), hooks))
                answer = receive(connection)
            if isinstance(answer, FabricoreError):
                raise answer
            self._hooks.register(answer.apply(self._device, self._originals, self.job, is_strict=True))
            self._given.update(answer.assigned)

    def _differing(self, name: str) -> list[Suspect]:
        if name not in self._suspects or not contents_of(sys.modules.get(name)):
            return []
        return [suspect for suspect in pickle.loads(self._suspects[name]) if suspect.rival() is not None]
