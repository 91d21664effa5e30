"""pytest's features in a marked test. The tests of this file use them, or run a user's suite that does."""

import logging
import os
import sys
import types
import warnings

import pytest
import torch

from support import write_script

EVENTS = []
SETTINGS = types.SimpleNamespace(scale=1, limits={"low": 0, "high": 9})
both_starts = pytest.mark.distributed(strategy=["ddp", "ddp_fork"])


def answer():
    return "real"


@pytest.fixture
def folder(tmp_path):
    """Runs once, in pytest's process, and checks what the ranks' fixtures have done."""
    yield tmp_path
    assert [file.read_text() for file in sorted(tmp_path.iterdir())] == ["model loader test -loader final -model"] * 2


@pytest.fixture(params=[3])
def model(fabric, folder, request):
    EVENTS.append("model")
    yield fabric.setup(torch.nn.Linear(request.param, 1))
    fabric.barrier()
    (folder / str(fabric.global_rank)).write_text(" ".join([*EVENTS, "-model"]))


@pytest.fixture
def loader(model, request):
    request.addfinalizer(lambda: EVENTS.append("final"))
    EVENTS.append("loader")
    yield [model.in_features, request.config.getoption("--import-mode"), request.node.name.partition("[")[0]]
    EVENTS.append("-loader")


@both_starts
def test_fixtures_that_use_fabric(loader):
    EVENTS.append("test")
    assert loader == [3, "importlib", "test_fixtures_that_use_fabric"]


@pytest.mark.distributed
class TestInAClass:
    @pytest.fixture
    def fabric(self, fabric):
        fabric.seed_everything(5 + fabric.global_rank)
        return fabric

    @pytest.fixture(autouse=True)
    def remember_the_rank(self, fabric):
        self.rank = fabric.global_rank

    def test_methods_and_overrides(self, fabric):
        assert fabric.all_gather_object((self.rank, torch.initial_seed())) == [(0, 5), (1, 6)]


@pytest.fixture
def calls(monkeypatch, caplog):
    seen, module = [], sys.modules[__name__]
    monkeypatch.setattr(module, "answer", lambda: seen.append("called") or "patched")
    monkeypatch.setattr(SETTINGS, "scale", 2)
    monkeypatch.setitem(SETTINGS.limits, "high", 5)
    monkeypatch.delitem(SETTINGS.limits, "low")
    caplog.set_level(logging.INFO, "mine")
    return types.SimpleNamespace(seen=seen, log=caplog)


@pytest.mark.distributed(strategy=["ddp", "ddp_fork", "dp"])
def test_the_built_in_fixtures(fabric, calls, monkeypatch, capsys, caplog, recwarn):
    rank = fabric.global_rank
    assert (answer(), calls.seen, vars(SETTINGS)) == ("patched", ["called"], {"scale": 2, "limits": {"high": 5}})
    monkeypatch.setenv("MINE", str(rank))
    assert fabric.all_gather_object(os.environ["MINE"])[rank] == str(rank)
    monkeypatch.undo()
    assert (answer(), SETTINGS.scale, "MINE" in os.environ) == ("real", 1, False)

    print("out", rank)
    with capsys.disabled():
        print(end="")
    print("err", rank, file=sys.stderr)
    assert capsys.readouterr() == (f"out {rank}\n", f"err {rank}\n")

    logging.getLogger("mine").info("from %d", rank)
    logging.getLogger("mine").debug("too low")
    assert calls.log.record_tuples == [("mine", logging.INFO, f"from {rank}")] and f"from {rank}" in caplog.text

    warnings.warn("noted", FutureWarning, stacklevel=1)
    assert str(recwarn.pop(FutureWarning).message) == "noted"


@both_starts
def test_a_mocker_patches_its_rank(fabric, mocker):
    mock = mocker.patch(f"{__name__}.answer", return_value=fabric.global_rank)
    assert (answer(), mock.call_count) == (fabric.global_rank, 1)


@both_starts
def test_descriptors_are_captured(fabric, capfdbinary):
    os.write(1, b"%d" % fabric.global_rank)
    assert capfdbinary.readouterr().out == b"%d" % fabric.global_rank


LIBRARY = """
def by_rank(rank):
    if rank == 0:
        return "first"
    return "other"

def in_a_fork():
    return 1

def in_a_plain_launch(fabric):
    return 2
"""

USER_TESTS = """
import os, warnings
import pytest
import library
from fabricore import Fabric
from fabricore.strategies import DDPStrategy

@pytest.fixture
def resource(fabric, request):
    yield
    (file := request.config.rootpath / f"{request.node.name}-{fabric.global_rank}.closed").write_text("alone")
    file.write_text(str(fabric.all_reduce(1, reduce_op="sum").item()))

@pytest.fixture
def broken(resource):
    raise KeyError("in the set-up")

@pytest.fixture
def untidy(resource):
    yield
    raise KeyError("in the teardown")

@pytest.mark.distributed
def test_fails(fabric, resource):
    assert [fabric.global_rank] == [0]
    fabric.all_reduce(5, reduce_op="sum")

@pytest.mark.distributed
def test_skips(fabric, resource):
    if fabric.global_rank:
        pytest.skip("not today")
    fabric.barrier()

@pytest.mark.distributed
def test_desync(fabric, resource):
    if fabric.global_rank:
        fabric.barrier()

@pytest.mark.distributed
def test_broken(broken):
    pass

@pytest.mark.distributed
def test_untidy(untidy):
    pass

@pytest.mark.distributed([1, 2], strategy=["ddp", DDPStrategy()], precision=[None, "bf16-mixed"])
def test_lists(fabric, request):
    assert ("bf16" in request.node.name) == (fabric.strategy.precision.precision == "bf16-mixed")
    assert f"world_size={fabric.world_size}" in request.node.name

@pytest.mark.distributed
@pytest.mark.filterwarnings("ignore:hidden")
def test_warns(fabric, monkeypatch, tmp_path):
    for text in ("on all ranks", f"on rank {fabric.global_rank}", "hidden"):
        warnings.warn(text, DeprecationWarning)
    monkeypatch.chdir(tmp_path)
    library.by_rank(fabric.global_rank)

@pytest.mark.distributed(strategy="ddp_fork")
def test_fork():
    library.in_a_fork()

def test_unmarked(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Fabric(accelerator="cpu", devices=2).launch(library.in_a_plain_launch)
"""


@pytest.mark.slow
def test_teardown_lists_warnings_and_coverage_in_a_users_suite(pytester):
    pytester.makepyfile(library=LIBRARY, test_user=USER_TESTS)
    result = pytester.runpytest_subprocess("-v", "--cov=library", "--cov-branch")
    result.assert_outcomes(passed=11, failed=4, skipped=1, warnings=3)
    for line in [
        "*test_lists?world_size=2-strategy=DDPStrategy-precision=bf16-mixed? PASSED*",
        "E * assert ?1? == ?0?",
        "FAILED*test_desync*DesyncError*",
        "FAILED*test_broken*in the set-up*",
        "FAILED*test_untidy*in the teardown*",
        "*test_user.py:*: DeprecationWarning: on rank 1",
        "library.py * 100%",
    ]:
        result.stdout.fnmatch_lines([line])
    # Where a rank has left the test while another was in a collective, the teardown's own collectives raise.
    totals = {"fails": "alone", "skips": "alone", "desync": "alone", "broken": "2", "untidy": "2"}
    expected = {f"test_{name}-{rank}": total for name, total in totals.items() for rank in (0, 1)}
    assert {file.stem: file.read_text() for file in pytester.path.glob("*.closed")} == expected
    assert [file.name for file in pytester.path.glob(".coverage*")] == [".coverage"]


WINDOWS = """
import os, signal, socket, sys
import pytest

for owner, names in ((os, "fork register_at_fork killpg getuid"), (signal, "SIGKILL SIGUSR1"), (socket, "AF_UNIX")):
    for name in names.split():
        delattr(owner, name)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios"]))
# Other plugins take this for Unix, and fail on what is missing.
sys.exit(pytest.main(["--disable-plugin-autoload", "-p", "fabricore"]))
"""


def test_without_unix_other_tests_run_and_fabric_says_why_it_cannot(pytester):
    pytester.makepyfile(
        """
        import pytest
        from fabricore import Fabric
        from fabricore.testing import assert_no_leaks

        def test_unrelated():
            with assert_no_leaks(), pytest.raises(RuntimeError, match="does not support Windows"):
                Fabric()

        @pytest.mark.distributed
        def test_marked():
            pass
        """
    )
    result = pytester.run(sys.executable, write_script(pytester.path, WINDOWS))
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["E *does not support Windows*"])
