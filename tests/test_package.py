"""The shape of the package: which way imports run, what is public, and what importing it does."""

import ast
import collections
import graphlib
import inspect
import re
from pathlib import Path

import torch

from fabricore._utils.stack import FUNCTION_CALLERS
from public_api import public_api, public_objects
from support import ROOT, run_python

# Each part may import from itself and from the rows above it.
LAYERS = [
    {"errors", "__version__"},
    {"_utils"},
    {"serialization"},
    {"control"},
    {"transport"},
    {"collectives"},
    {"ops"},
    {"launch"},
    {"training"},
    {"data"},
    {"checkpoint", "steps"},
    {"spatial", "loggers"},
    {"context"},
    {"strategies"},
    {"fabric"},
    {"types", "utilities"},
    {"testing", "compat", "notebook"},
    {"cli"},
    {"__main__"},
]
SOURCES = sorted({path.resolve() for folder in ("fabricore", "strategies") for path in (ROOT / folder).rglob("*.py")})
MODULES = {
    ".".join(["fabricore", *path.relative_to(ROOT).with_suffix("").parts])
    .replace("fabricore.fabricore", "fabricore")
    .removesuffix(".__init__"): path
    for path in SOURCES
}


def imported_names(path):
    """Those inside functions and under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports():
    """Pairs of a module and a name that it imports from fabricore. The top `__init__` only loads names on demand."""
    for module, path in MODULES.items():
        if module != "fabricore":
            yield from ((module, name) for name in imported_names(path) if name.startswith("fabricore."))


def part_of(name):
    return name.split(".")[1]


def test_imports_run_one_way():
    row = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    pairs = {(module, part_of(name)) for module, name in own_imports() if part_of(name) != part_of(module)}
    assert {(module, part) for module, part in pairs if row[part] >= row[part_of(module)]} == set()


def test_modules_import_each_other_in_no_cycle():
    graph = graphlib.TopologicalSorter()
    for module, name in own_imports():
        graph.add(module, name if name in MODULES else name.rpartition(".")[0])
    # This raises a CycleError that lists the cycle.
    assert set(graph.static_order()) <= MODULES.keys()


def test_no_private_name_is_imported_across_packages():
    private = [(module, name) for module, name in own_imports() if any(map(is_private, name.split(".")[2:]))]
    assert [(module, name) for module, name in private if part_of(module) != part_of(name)] == []


def test_the_layers_above_the_core_use_only_the_communicator():
    algorithms = re.compile(r"fabricore\.(collectives\.(tensors|objects|p2p|work)|transport\.(?!reduce))")
    core = {"transport", "collectives"}
    assert [pair for pair in own_imports() if algorithms.match(pair[1]) and part_of(pair[0]) not in core] == []


def test_the_functions_that_tracebacks_are_cut_at_exist():
    assert [f"def {name}(" in Path(path).read_text() for path, name in FUNCTION_CALLERS] == [True] * 3


def is_private(name):
    return re.match("_[^_]", name) is not None


def private_attributes(path):
    """Pairs of an object, as it is written, and a private attribute of it. `getattr` and its like count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "delattr"), [owner, ast.Constant(str(name)), *_]
            ) if is_private(name):
                yield ast.unparse(owner), name


def private_definitions(path):
    """What the classes and modules of a file define, or assign to `self`."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case (
                ast.FunctionDef(name) | ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store())
            ):
                yield name


def defined_by_part():
    defined = collections.defaultdict(set)
    for module, path in MODULES.items():
        defined[part_of(f"{module}.")].update(filter(is_private, private_definitions(path)))
    return defined


def test_no_private_attribute_is_used_across_packages():
    defined = defined_by_part()
    ours = set().union(*defined.values())
    wrong = [
        f"{module}: {owner}.{name}"
        for module, path in MODULES.items()
        if not module.endswith("_compat")
        for owner, name in private_attributes(path)
        # These two use private names of Lightning and pytest, some of which are spelled like ours.
        if name in ours - defined[part := part_of(f"{module}.")]
        and (part not in ("compat", "testing") or re.search("core|fabric|strategy", owner))
    ]
    # ctypes documents the first.
    assert set(wrong) <= {"fabricore.transport.segment: _libc_with_gil._name"}


def test_private_torch_names_are_in_one_module():
    """It finds those that are reached through `torch`, and those of torch's objects, whatever holds them."""
    weight = torch.nn.Linear(1, 1).weight
    objects = [
        weight,
        torch.nn.Module(),
        torch.optim.SGD([weight]),
        torch.utils.data.DataLoader([]),
        torch.amp.GradScaler,
    ]
    objects += [torch.distributed.ProcessGroup, torch.distributed.Work, torch.nn.parallel.DistributedDataParallel]
    objects += [
        iter(torch.utils.data.DataLoader([])),
        torch.utils.data.DataLoader,
        torch.optim.lr_scheduler.LRScheduler,
    ]
    torchs, defined = {name for each in objects for name in dir(each)}, defined_by_part()
    through_torch = re.compile(r"^(torch|dist|nn|F|functional)\.(\w+\.)*_(?!_)")
    wrong = []
    for module, path in MODULES.items():
        if path.name != "torch_compat.py":
            own = defined[part_of(f"{module}.")]
            wrong += [f"{module}: {name}" for name in imported_names(path) if through_torch.match(name)]
            for owner, name in private_attributes(path):
                is_torchs = name in torchs and (name not in own or owner == "super()")
                if through_torch.match(f"{owner}.{name}") or is_torchs or name.startswith(("_ddp_p", "_fsdp_p")):
                    wrong.append(f"{module}: {owner}.{name}")
    assert wrong == []


def test_public_names_and_their_parameters():
    """Programs depend on these. A line may be added, or gain a parameter with a default, but never be taken away."""
    assert public_api() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_public_names_have_docstrings():
    described = {name: value for name, value in public_objects() if callable(value) or isinstance(value, property)}
    assert [name for name, value in described.items() if not inspect.getdoc(value)] == []


def test_importing_starts_nothing_and_patches_nothing():
    source = """if True:
        import os, signal, sys, threading
        import fabricore, fabricore.errors
        assert "torch" not in sys.modules
        import copyreg, torch
        def state():
            owners = torch, torch.distributed, torch.Tensor, torch.nn.Module, torch.utils.data.DataLoader
            members = [{name: id(value) for name, value in vars(owner).items() if callable(value)} for owner in owners]
            signals = [signal.getsignal(number) for number in (2, 15)]
            return members, signals, dict(os.environ), sys.excepthook, threading.active_count(), list(sys.meta_path)
        before = state()
        fabricore.Fabric(accelerator="cpu", devices=2), fabricore.ops, fabricore.spatial, fabricore.loggers
        assert state() == before and "torch._dynamo" not in sys.modules
    """
    assert run_python("-c", source).stderr == ""


def test_the_top_level_folder_names_the_right_import():
    assert "import fabricore.strategies" in run_python("-c", "import strategies", cwd=ROOT, check=False).stderr
