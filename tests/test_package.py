"""The shape of the package: which way imports run, what is public, and what importing it does."""

import ast
import importlib
import re

import pytest

from support import ROOT, run_python

# Each may import from its own row and the rows below.
LAYERS = [
    {"__main__", "cli", "checkup", "testing"},
    {"fabric", "verbs", "reporting", "session"},
    {"strategies"},
    {"training", "loggers", "spatial", "launch"},
    {"ops"},
    {"collectives"},
    {"errors", "_torch_private", "__version__"},
]
SOURCES = sorted({path.resolve() for folder in ("fabricore", "strategies") for path in (ROOT / folder).rglob("*.py")})

# Programs depend on these, so names may be added here but never taken away.
PUBLIC = {
    "fabricore": "Fabric is_wrapped register_strategy seed_everything shutdown",
    "fabricore.cli": "main",
    "fabricore.collectives": "Collective SingleDeviceCollective TorchCollective",
    "fabricore.errors": "CollectiveTimeoutError DesyncError FabricoreError RankDiedError RemoteError "
    "SerializationError",
    "fabricore.launch": "",
    "fabricore.loggers": "CSVLogger Logger TensorBoardLogger",
    "fabricore.ops": "Broadcast Gather ReduceAddCoalesced Scatter class_reduce differentiable_all_gather "
    "differentiable_all_reduce differentiable_all_to_all differentiable_broadcast differentiable_reduce_scatter "
    "gather_all_tensors reduce",
    "fabricore.spatial": "SpatialTensor convolution halo_exchange replicated shard",
    "fabricore.strategies": "DDPStrategy DataParallelStrategy FSDPStrategy ModelParallelStrategy SingleDeviceStrategy "
    "SpatialStrategy Strategy available_strategies register_strategy",
    "fabricore.testing": "assert_no_leaks",
    "fabricore.training": "",
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    depth = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    wrong = []
    for path in SOURCES:
        part = next(name for name in path.relative_to(ROOT).with_suffix("").parts if name != "fabricore")
        if part == "__init__":
            continue
        for target in {name.split(".")[1] for name in imported_names(path) if name.startswith("fabricore.")}:
            # The launcher knows nothing of models.
            is_beside_launcher = part == "launch" != target and depth[target] == depth[part]
            if depth[target] < depth[part] or is_beside_launcher:
                wrong.append(f"{path.relative_to(ROOT)} imports {target}")
    assert wrong == []


def test_private_torch_names_are_in_one_module():
    private = re.compile(r"^(torch|dist|nn|F)\.(\w+\.)*_(?!_)")
    wrong = []
    for path in SOURCES:
        attributes = [
            ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
        ]
        if path.name != "torch_compat.py":
            wrong += [f"{path.name}: {name}" for name in (*attributes, *imported_names(path)) if private.match(name)]
    assert wrong == []


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(getattr(module, member).__doc__ for member in module.__all__)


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
