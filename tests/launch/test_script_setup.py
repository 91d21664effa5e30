"""What a script sets up before `launch(fn)` reaches the ranks: logging, and torch's settings."""

import contextlib
import copy
import importlib
import io
import logging
import logging.handlers
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from support import cpu_fabric, run_python, write_script

LIBRARY = """
    import logging, os

    RANK = os.environ.get("RANK")
    log = logging.getLogger("own_library")
    log.setLevel(logging.ERROR)
    log.addHandler(logging.StreamHandler())
    log.handlers[0].setFormatter(logging.Formatter(f"rank {RANK}: %(message)s"))
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    write_script(tmp_path, LIBRARY, "own_library.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_library")
    del sys.modules["own_library"], logging.root.manager.loggerDict["own_library"]


def test_a_script_keeps_its_logging_and_its_patches(tmp_path):
    write_script(tmp_path, "import torch\ntorch.nn.Tanh.forward = lambda self, x: x", "fixes.py")
    source = """
        import functools, logging, torch, fixes
        from absl import flags, logging as absl
        from torch.nn import functional
        from fabricore import Fabric

        logging.basicConfig(level=logging.INFO, format="%(levelname)s! %(message)s")
        flags.FLAGS(["job"])
        absl.get_absl_handler().use_absl_log_file("job", ".")
        logging.root.addHandler(absl.get_absl_handler())
        CALLS, original = [], functional.relu

        @functools.wraps(original)
        def relu(x, **options):
            CALLS.append("relu")
            return original(x, **options) + 1

        def work(fabric):
            results = [layer()(torch.tensor(2.0)).item() for layer in (torch.nn.ReLU, torch.nn.Tanh)]
            logging.info("from %d: %s %s", fabric.global_rank, [*results, relu(torch.tensor(-1)).item()], len(CALLS))

        functional.relu = relu
        Fabric(accelerator="cpu", devices=2).launch(work)
    """
    lines = run_python(write_script(tmp_path, source), cwd=tmp_path).stderr.splitlines()
    assert sorted(line for line in lines if "!" in line) == [f"INFO! from {rank}: [3.0, 2.0, 1] 2" for rank in (0, 1)]
    assert (tmp_path / "job.INFO").read_text().count("from") == 2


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
def test_handlers_get_records_without_doubling_those_of_an_import(library, is_imported_late, tmp_path, capsys):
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


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_handlers_in_memory_get_whole_records_in_order_with_the_output(strategy, capsys, caplog):
    def work(fabric):
        log = logging.getLogger("memory")
        for number in range(20):
            print(number)
            log.warning("%s", number, extra={"lock": threading.Lock(), "step": number})
        try:
            raise KeyError("label")
        except KeyError:
            log.exception("failed")
        loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: log.error("in a worker"))
        list(loader)

    text, buffer = io.StringIO(), logging.handlers.BufferingHandler(100)
    with logging_to(logging.getLogger("memory"), buffer, *map(logging.StreamHandler, (text, sys.stdout))):
        cpu_fabric(1, strategy).launch(work)
        assert [record.step for record in buffer.buffer[:20]] == list(range(20))
    assert text.getvalue().endswith("KeyError: 'label'\nin a worker\n") and caplog.messages[-1] == "in a worker"
    assert capsys.readouterr().out.split()[:40] == [str(number // 2) for number in range(40)]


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
