"""PyTorch's own tests of a backend, on ours. `make test-torch` runs them, and `BACKEND=gloo` on gloo."""

import multiprocessing
import os
import tempfile

import pytest

import fabricore

BACKEND = os.environ.get("BACKEND", "fabricore")
# torch's module reads these while it is imported. It chooses its tests by the backend's name, and ours gets gloo's.
os.environ["BACKEND"] = "gloo"
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("TEMP_DIR", tempfile.gettempdir())
fabricore.register_backend()

import torch._dynamo  # noqa: E402, F401
from torch.testing._internal import common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

distributed_test.BACKEND = os.environ["BACKEND"] = BACKEND
# torch's own runner sets this from its command line.
common_utils.SEED = 1234

# The tests that cannot pass on another backend than gloo, by the beginnings of their names.
NEED_GLOO = {
    "test_accumulate_gradients_no_sync": "builds its model only for backends that it knows by name",
    "test_barrier_timeout": "expects gloo's words for a timeout",
    "test_monitored_barrier_gloo": "torch refuses monitored_barrier on other backends, or expects gloo's words",
}


@pytest.fixture(autouse=True)
def expect_failures(request):
    for beginning, reason in NEED_GLOO.items():
        if BACKEND != "gloo" and request.node.name.startswith(beginning):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


class TestBackend(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # Spawned ranks would each import torch again, which takes longer than most of the tests.
        self._start_processes(multiprocessing.get_context("fork").Process)
