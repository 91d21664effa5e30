import subprocess
import sys

import pytest
import torch.distributed as dist

from fabricore.testing import assert_no_leaks

USER_TESTS = """
import threading
import pytest

class Point:
    pass

@pytest.fixture
def scale():
    return 10

@pytest.fixture
def guard():
    return threading.Lock()

@pytest.mark.distributed(world_size=[1, 3], timeout=60)
@pytest.mark.parametrize("offset", [0, 1])
def test_passes(fabric, scale, offset, tmp_path):
    (tmp_path / str(fabric.global_rank)).touch()
    assert fabric.all_gather_object(scale + offset) == [scale + offset] * len(list(tmp_path.iterdir()))
    assert type(fabric.broadcast(Point())) is Point
    with pytest.raises(ZeroDivisionError):
        1 / 0

@pytest.mark.distributed(world_size=3)
class TestInAClass:
    def test_inherits(self, fabric):
        assert fabric.world_size == 3

    @pytest.mark.distributed(2, strategy="ddp_fork")
    def test_overrides(self, fabric, guard):
        assert fabric.world_size == 2 and guard.acquire()

@pytest.mark.distributed
def test_fails_on_one_rank(fabric):
    print("said on rank", fabric.global_rank)
    found = {"loss": 1, "step": 5 + fabric.global_rank}
    assert found == {"loss": 1, "step": 5}
    fabric.barrier()

@pytest.mark.distributed
def test_skips(fabric):
    if fabric.global_rank:
        pytest.skip("not today")
    fabric.barrier()

@pytest.mark.distributed
def test_a_skip_hides_no_failure(fabric):
    if fabric.global_rank == 0:
        pytest.skip("not today")
    with pytest.raises(KeyError):
        with pytest.raises(RuntimeError):
            fabric.barrier()

@pytest.mark.distributed
def test_xfails_inside(fabric):
    pytest.xfail("known")

@pytest.mark.distributed
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfails_by_mark(fabric):
    {}[0]

@pytest.mark.distributed
def test_unpicklable_fixture(guard):
    pass

def test_no_marker(fabric):
    pass
"""


@pytest.mark.parametrize("options", [["--import-mode=prepend"], ["--import-mode=importlib", "-n", "2"]], ids=" ".join)
@pytest.mark.slow_unless("prepend")
def test_a_users_suite(pytester, options):
    (pytester.mkdir("nested") / "test_user.py").write_text(USER_TESTS)
    result = pytester.runpytest_subprocess("-rs", "--strict-markers", *options)
    result.assert_outcomes(passed=6, failed=3, skipped=1, xfailed=2, errors=1)
    output = result.stdout.str()
    for text in [
        "{'step': 6} != {'step': 5}",
        "Raised on rank 1",
        'assert found == {"loss": 1, "step": 5}',
        "said on rank 1",
        "not today",
        "DID NOT RAISE",
        "fixture guard",
        "needs `@pytest.mark.distributed",
    ]:
        assert text in output


def test_runs_that_do_not_use_it_do_not_import_torch(pytester):
    pytester.makepyfile(
        """
        import sys
        from fabricore.testing import assert_no_leaks

        def test_light(pytestconfig):
            with assert_no_leaks():
                assert pytestconfig.pluginmanager.has_plugin("fabricore")
            assert "torch" not in sys.modules
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_leaks_are_reported(monkeypatch):
    with pytest.raises(AssertionError) as caught, assert_no_leaks():
        process = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
        monkeypatch.setenv("MASTER_PORT", "1234")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    process.communicate(b"\n")
    dist.destroy_process_group()
    assert all(text in str(caught.value) for text in (f"process {process.pid}", "MASTER_PORT='1234'", "process group"))


@pytest.mark.distributed
def test_a_segment_is_reported(fabric):
    with pytest.raises(AssertionError, match="shared-memory segment"), assert_no_leaks():
        fabric.new_group()
    with assert_no_leaks():
        fabric.new_group().teardown()
