"""What a script sets up before `launch(fn)` reaches the ranks, or is named in a warning."""

import contextlib
import copy
import functools
import importlib
import io
import logging
import logging.handlers
import re
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from support import cpu_fabric, run_python, write_script

LIBRARY = """
    import logging, os, time

    SCALE, TABLE, NAMES, STARTED, RANK = 1, {"a": 1}, [], time.time(), os.environ.get("RANK")
    log = logging.getLogger("own_library")
    log.setLevel(logging.ERROR)
    log.addHandler(logging.StreamHandler())
    log.handlers[0].setFormatter(logging.Formatter(f"rank {RANK}: %(message)s"))

    def set_scale(scale):
        global SCALE
        SCALE = scale

    def helper():
        return 1

    class Model:
        width = 4

        def forward(self):
            return 1
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    write_script(tmp_path, LIBRARY, "own_library.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_library")
    del sys.modules["own_library"], logging.root.manager.loggerDict["own_library"]


def named_in_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cpu_fabric().launch(function, *args)
    assert all('start_method="popen"' in str(one.message) and one.filename == __file__ for one in caught)
    return sorted(name for one in caught for name in re.search(r"here: (.*?)\. They", str(one.message))[1].split(", "))


def test_a_script_keeps_its_logging_and_is_told_of_its_patches(tmp_path):
    write_script(tmp_path, "import torch\ntorch.nn.Tanh.forward = lambda self, x: x", "fixes.py")
    source = """
        import logging, torch, fixes
        from fabricore import Fabric

        logging.basicConfig(level=logging.INFO, format="%(levelname)s! %(message)s")
        for layer in (torch.nn.ReLU, torch.nn.GELU):
            layer.forward = lambda self, x: -x
        Fabric(accelerator="cpu", devices=2).launch(lambda fabric: logging.info("from %d", fabric.global_rank))
    """
    lines = run_python(write_script(tmp_path, source)).stderr.splitlines()
    assert sorted(line for line in lines if "!" in line) == ["INFO! from 0", "INFO! from 1"]
    (warning,) = [line for line in lines if "popen" in line]
    assert sorted(re.findall(r"(\w+)\.forward", warning)) == ["GELU", "ReLU", "Tanh"] and "script.py:8" in warning


@pytest.mark.parametrize("is_imported_late", [False, True])
def test_changed_values_and_functions_of_a_module_are_named(library, is_imported_late):
    import own_library as lib
    from own_library import TABLE, Model

    def work(fabric, module):
        importlib.import_module("own_library")

    argument = None if is_imported_late else library
    assert named_in_warnings(work, argument) == []
    lib.set_scale(2)
    TABLE["a"] = 2
    lib.NAMES.append("new")
    Model.width = 8
    lib.helper = functools.lru_cache(lib.helper)
    vars(lib)["Model"].forward = functools.wraps(Model.forward)(lambda self: 2)
    expected = ["Model.forward", "Model.width", "NAMES", "SCALE", "TABLE['a']", "helper"]
    assert named_in_warnings(work, argument) == [f"own_library.{name}" for name in expected]
    # Ranks that never import the module miss nothing.
    assert named_in_warnings(lambda fabric: None) == []


def test_mocks_and_patches_by_other_libraries_are_named():
    import cloudpickle

    vars(nn.functional)["relu"], relu = cloudpickle.dumps, nn.functional.relu
    try:
        with mock.patch("torch.nn.Linear.forward"):
            found = named_in_warnings(lambda fabric: None)
    finally:
        vars(nn.functional)["relu"] = relu
    assert found == ["torch.nn.functional.relu", "torch.nn.modules.linear.Linear.forward"]


def test_a_patch_that_an_import_repeats_on_the_ranks_gives_no_warning(library, tmp_path):
    source = "import own_library\nown_library.Model.forward = lambda self: 2\ndef work(_): own_library.helper()"
    write_script(tmp_path, source, "own_fixes.py")
    importlib.invalidate_caches()
    try:
        assert named_in_warnings(importlib.import_module("own_fixes").work) == []
    finally:
        del sys.modules["own_fixes"]


@pytest.mark.parametrize("imported", ["own_fixes", "own_library"])
def test_a_patch_is_compared_after_the_late_import_that_makes_it(library, tmp_path, imported):
    (tmp_path / "own_fixes").mkdir()
    write_script(tmp_path / "own_fixes", "import own_library\ndef forward(self): return 2", "parts.py")
    source = "from own_fixes.parts import forward, own_library\nown_library.Model.forward = forward"
    write_script(tmp_path / "own_fixes", source, "__init__.py")
    importlib.invalidate_caches()
    importlib.import_module("own_fixes")
    try:
        found = named_in_warnings(lambda fabric: importlib.import_module(imported).__name__)
    finally:
        del sys.modules["own_fixes"], sys.modules["own_fixes.parts"]
    assert found == ([] if imported == "own_fixes" else ["own_library.Model.forward"])


@contextlib.contextmanager
def logging_to(logger, *handlers):
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


@pytest.mark.parametrize("is_imported_late", [False, True])
def test_handlers_are_copied_without_doubling_those_of_an_import(library, is_imported_late, tmp_path, capsys):
    def work(fabric, module):
        log = importlib.import_module("own_library").log
        log.info("shown %d", fabric.global_rank)
        log.info("secret")
        log.debug("too fine")

    plain = logging.FileHandler(tmp_path / "plain", mode="w")
    rotating = logging.handlers.RotatingFileHandler(tmp_path / "rotating", maxBytes=10**6)
    rotating.setFormatter(logging.Formatter("<%(message)s>"))
    library.log.setLevel(logging.INFO)
    library.log.addFilter(lambda record: record.msg != "secret")
    with logging_to(library.log, plain), logging_to(logging.root, rotating):
        library.log.info("before")
        cpu_fabric().launch(work, None if is_imported_late else library)
        library.log.info("after")
    expected = ["after", "before", "shown 0", "shown 1"]
    assert sorted((tmp_path / "plain").read_text().splitlines()) == expected
    assert sorted((tmp_path / "rotating").read_text().splitlines()) == [f"<{line}>" for line in expected]
    shown = [line for line in capsys.readouterr().err.splitlines() if "None" not in line]
    assert sorted(shown) == ["rank 0: shown 0", "rank 1: shown 1"]


class Shouting(logging.Formatter):
    def format(self, record):
        return record.getMessage().upper()


def test_a_handler_with_classes_from_a_module_works_from_the_first_record(capsys):
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(Shouting())
    with logging_to(logging.getLogger("loud"), handler):
        cpu_fabric().launch(lambda fabric: logging.getLogger("loud").error("hey"))
    assert capsys.readouterr().out == "HEY\nHEY\n"


def test_a_handler_that_cannot_work_on_the_ranks_is_named():
    with logging_to(logging.root, logging.StreamHandler(io.StringIO())):
        assert named_in_warnings(lambda fabric: None) == ["the StreamHandler of the logger 'root'"]


def test_settings_of_the_compiler_and_of_torch_reach_the_ranks():
    import torch._dynamo

    class Options:
        pass

    def look(fabric=None):
        from torch._dynamo import config, eval_frame

        return (
            config.suppress_errors,
            [function() for function in config.reorderable_logging_functions],
            eval_frame._stance.stance,
            torch._logging._internal.log_state.is_artifact_enabled("graph_breaks"),
            Options in torch.serialization.get_safe_globals(),
            torch.__future__.get_swap_module_params_on_conversion(),
            torch.tensor(1e-40).mul(1).item() == 0,
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=True, reorderable_logging_functions={lambda: 7}))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.serialization.safe_globals([Options]))
        for setter in (torch.__future__.set_swap_module_params_on_conversion, torch.set_flush_denormal):
            setter(True)
            stack.callback(setter, False)
        torch._logging.set_logs(graph_breaks=True)
        stack.callback(torch._logging.set_logs)
        assert cpu_fabric(1).launch(look) == look() == (True, [7], "force_eager", True, True, True, True)
    with torch._dynamo.config.patch(suppress_errors=True):
        assert cpu_fabric(1).launch(look) == look()


def test_an_option_is_set_when_a_rank_first_imports_its_module():
    from torch._inductor import config

    def look(fabric):
        from torch._inductor import config

        return config.max_autotune

    with config.patch(max_autotune=True):
        assert cpu_fabric(1).launch(look) is True


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_parametrized_models_enter_and_leave_a_launch(strategy):
    def step(model, fabric=None):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if fabric is not None:
            model, optimizer = fabric.setup(model, optimizer)
        model(torch.ones(2, 4))[0].sum().backward()
        optimizer.step()
        return model

    model = nn.Sequential(
        parametrizations.weight_norm(nn.Linear(4, 4)),
        parametrizations.orthogonal(nn.Linear(4, 4)),
        parametrizations.spectral_norm(nn.Linear(4, 4)),
        parametrizations.weight_norm(nn.GRU(4, 2), "weight_hh_l0"),
    )
    trained = cpu_fabric(strategy=strategy).launch(lambda fabric, model: step(model, fabric), model)
    expected = step(model)
    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    torch.testing.assert_close(copy.deepcopy(trained[:3])(torch.ones(4)), expected[:3](torch.ones(4)))
    with parametrize.cached():
        assert trained[0].weight is trained[0].weight
    assert type(parametrize.remove_parametrizations(trained[0], "weight")) is nn.Linear
