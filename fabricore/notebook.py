"""The `%%ranks` cell magic, which `%load_ext fabricore` adds."""

import ast
import contextlib
import hashlib
import symtable
import sys
from collections.abc import Iterator
from typing import Any

from fabricore._utils.python_compat import add_note
from fabricore._utils.text import name_error, name_ranks
from fabricore.errors import UsageError
from fabricore.fabric import Fabric
from fabricore.launch.console.display import rank_shell
from fabricore.launch.lasting.ranks import LastingRanks, is_in_place, is_running, latest_running
from fabricore.launch.processes.worker import own_names
from fabricore.serialization.pickler import Packer

# A value in each of the formats that a notebook can show, and the metadata of those.
_Formatted = tuple[dict[str, Any], dict[str, Any]]


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext fabricore`."""
    shell.register_magic_function(_RanksMagic(shell).ranks, "cell")


class _RanksMagic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        # The ranks that a cell has started, and the `Fabric` or the number of ranks that they were started from.
        self._started: LastingRanks[Any] | None = None
        self._origin: Fabric | int | None = None
        # What the notebook's `fabric` was then. Running the cell that makes it again asks for new ranks.
        self._fabric_at_start: object = None
        # The ranks of the last cell, and a hash of each notebook variable as they have it.
        self._last: LastingRanks[Any] | None = None
        self._hashes: dict[str, bytes] = {}

    def ranks(self, line: str, cell: str) -> Any:
        """Run the cell on lasting ranks, where `fabric` is defined and variables stay from cell to cell.

        `%%ranks` uses the ranks of the latest `fabric.start()`, or else starts those of the notebook's `fabric`.
        An argument chooses others: the name of started ranks or of a `Fabric`, or a number of ranks.

        The notebook's variables that the cell reads are copied to the ranks, and again once they have changed. A name
        that a `%%ranks` cell has assigned is the ranks' own from then on.
        """
        shell = self._shell
        source = shell.transform_cell(cell)
        filename = shell.compile.cache(source, shell.execution_count, raw_code=cell)
        names = set(_global_names(symtable.symtable(source, filename, "exec")))
        ranks = self._choose(line.partition("#")[0].strip())
        if ranks is not self._last:
            self._last, self._hashes = ranks, {}
        if is_in_place(ranks):
            return ranks.run(_run_in_notebook, source, filename, shell.user_ns)
        names &= shell.user_ns.keys() - shell.user_ns_hidden.keys() - {"fabric"}
        hashes, problems = self._hash(names - ranks.run(_own_names))
        copies = {name: shell.user_ns[name] for name, digest in hashes.items() if self._hashes.get(name) != digest}
        if copies:
            ranks.run(_define, copies)
            self._hashes.update(hashes)
        try:
            values = ranks.run_all(_run_cell, source, filename)
        except NameError as error:
            for name, problem in problems.items():
                if repr(name) in str(error):
                    add_note(error, f"The notebook's `{name}` cannot be pickled ({problem}). Make it on the ranks.")
            raise
        return self._show(values)

    def _choose(self, argument: str) -> LastingRanks[Any]:
        """The ranks that the cell is for. They are started if they have to be."""
        namespace, latest = self._shell.user_ns, latest_running()
        if argument:
            chosen = int(argument) if argument.isdecimal() else namespace.get(argument)
            if not isinstance(chosen, LastingRanks | Fabric) and not (argument.isdecimal() and chosen):
                raise UsageError(
                    f"%%ranks takes a number of ranks, or the name of a `Fabric` or of started ranks, not {argument!r}."
                )
        elif latest is not None and latest is not self._started:
            chosen = latest
        elif self._origin is not None and namespace.get("fabric") is self._fabric_at_start:
            chosen = self._origin
        else:
            fabrics: list[Any] = [value for value in namespace.values() if isinstance(value, Fabric)]
            chosen = namespace["fabric"] if isinstance(namespace.get("fabric"), Fabric) else (fabrics or [None])[-1]
            if chosen is None:
                raise UsageError("%%ranks needs ranks. Write `%%ranks 2`, or first make `fabric = Fabric(devices=2)`.")
        if isinstance(chosen, LastingRanks):
            return chosen
        if self._started is not None and (self._origin != chosen or not is_running(self._started)):
            self._started.stop()
            self._started = None
            print("fabricore: starting new ranks, without the variables of the earlier ones.", file=sys.stderr)
        if self._started is None:
            self._started = (chosen if isinstance(chosen, Fabric) else Fabric(devices=chosen, strategy="ddp")).start()
            self._origin, self._fabric_at_start = chosen, namespace.get("fabric")
        return self._started

    def _hash(self, names: set[str]) -> tuple[dict[str, bytes], dict[str, str]]:
        """A hash of each of the notebook's variables that can be pickled, and for the others the reason why not."""
        hashes, problems = {}, {}
        for name in names:
            try:
                packed = Packer(defining=True).pack(self._shell.user_ns[name])
            except Exception as error:
                problems[name] = name_error(error)
                continue
            digest = hashlib.sha256(packed.stream + repr(packed.specs).encode())
            for buffer in packed.buffers():
                digest.update(buffer.as_array().data if buffer.size else b"")
            hashes[name] = digest.digest()
        return hashes, problems

    def _show(self, values: list[_Formatted | None]) -> Any:
        """A value that is the same on all ranks is the cell's result. Different ones are shown under their ranks."""
        distinct = [value for rank, value in enumerate(values) if value is not None and values.index(value) == rank]
        if len(distinct) == 1 and None not in values:
            return _Result(distinct[0])
        for value in distinct:
            print(f"{name_ranks(rank for rank, other in enumerate(values) if other == value)}:", flush=True)
            self._shell.display_pub.publish(data=value[0], metadata=value[1])
        return None


class _Result:
    """A value that was formatted on the ranks, and that stays there."""

    def __init__(self, formatted: _Formatted) -> None:
        self._formatted = formatted

    def _repr_mimebundle_(self, **_: object) -> _Formatted:
        return self._formatted

    def __repr__(self) -> str:
        return str(self._formatted[0].get("text/plain", ""))


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    """The global names that the code reads, in its functions and classes too."""
    for symbol in table.get_symbols():
        # `count += 1` reads a name that the table only lists as assigned.
        if symbol.is_global() and not symbol.is_imported():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _global_names(child)


# The functions below run on the ranks.


def _own_names(fabric: Fabric) -> set[str]:
    return own_names


def _define(fabric: Fabric, variables: dict[str, Any]) -> None:
    vars(sys.modules["__main__"]).update({name: value for name, value in variables.items() if name not in own_names})


def _run_in_notebook(fabric: Fabric, source: str, filename: str, namespace: dict[str, Any]) -> Any:
    namespace["fabric"] = fabric
    return _execute(source, filename, namespace)


def _run_cell(fabric: Fabric, source: str, filename: str) -> _Formatted | None:
    shell, main = rank_shell(), sys.modules["__main__"]
    # Line magics, such as `%time`, look for variables here.
    shell.user_module, shell.user_ns = main, vars(main)
    vars(main)["fabric"] = fabric
    with shell.builtin_trap, _noting_assignments(vars(main)):
        value = _execute(source, filename, vars(main))
    is_quiet = value is None or shell.displayhook.semicolon_at_end_of_expression(source)
    return None if is_quiet else shell.display_formatter.format(value)


@contextlib.contextmanager
def _noting_assignments(namespace: dict[str, Any]) -> Iterator[None]:
    # Only ids are kept, so that `del model` frees the memory at once.
    before = {name: id(value) for name, value in namespace.items()}
    try:
        yield
    finally:
        own_names.update(name for name, value in namespace.items() if before.get(name) != id(value))
        own_names.intersection_update(namespace)


def _execute(source: str, filename: str, namespace: dict[str, Any]) -> Any:
    """Run a cell, and return the value of its last line if that is an expression."""
    tree = ast.parse(source, filename)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, filename, "exec"), namespace)
    return (
        eval(compile(ast.Expression(last.value), filename, "eval"), namespace) if isinstance(last, ast.Expr) else None
    )
