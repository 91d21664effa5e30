"""Whatever makes a rank leave a collective early either keeps the ranks in step or breaks the group."""

import linecache
import random
import signal
import sys
import types
from unittest import mock

import pytest
import torch

from fabricore.collectives import tensors
from fabricore.control.monitor import Monitor
from fabricore.errors import FabricoreError, SerializationError
from support import cpu_fabric

VERBS = {
    "all_reduce": lambda f, group, step: f.all_reduce(dict.fromkeys(range(2000), float(step)), group)[0].item(),
    "all_gather_object": lambda f, group, step: sum(x[0] for x in f.all_gather_object([step] * 50_000, group)) / 2,
    "low level": lambda f, group, step: group.all_reduce(torch.full((10**5, 2), float(step)).T, "mean")[0, 0].item(),
}


class AlarmError(Exception):
    pass


@pytest.mark.parametrize("kind", [KeyboardInterrupt, AlarmError])
@pytest.mark.parametrize("verb", VERBS)
def test_an_interrupt_never_pairs_different_steps(verb, kind):
    def job(fabric):
        def interrupt(number, frame):
            # An interrupt in the user's own code, or before the library's first line, is the user's to handle.
            while frame is not None and not frame.f_code.co_filename.endswith("guard.py"):
                frame = frame.f_back
            if frame is not None and "return function(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                raise kind

        signal.signal(signal.SIGALRM, interrupt)
        draw, interrupted = random.Random(0), 0
        for _ in range(10):
            group = fabric.new_group([0, 1])
            if fabric.is_global_zero:
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-4, 5e-3), 1e-3)
            for step in range(50):
                try:
                    assert VERBS[verb](fabric, group, step) == step
                except (kind, SerializationError):
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    interrupted += 1
                except FabricoreError as error:
                    assert "another thread" not in str(error)
                    interrupted += 1
                    break
            signal.setitimer(signal.ITIMER_REAL, 0)
        return interrupted

    assert cpu_fabric(timeout=20).launch(job) >= 5


@pytest.mark.distributed(world_size=2)
def test_a_second_interrupt_does_not_keep_the_first_from_the_others(fabric):
    group, post = fabric.new_group([0, 1]), Monitor.post

    def interrupted_once(*_):
        Monitor.post = post
        raise AlarmError

    if fabric.is_global_zero:
        with (
            mock.patch.object(tensors, "all_reduce_raw", side_effect=AlarmError),
            mock.patch.object(Monitor, "post", interrupted_once),
            pytest.raises(AlarmError),
        ):
            group.all_reduce(torch.ones(1))
    else:
        with pytest.raises(FabricoreError, match="rank 0 was interrupted in all_reduce"):
            group.all_reduce(torch.ones(1))
    fabric.barrier()


@pytest.mark.distributed(world_size=3)
def test_an_object_that_one_rank_cannot_unpickle_raises_on_all(fabric):
    module = types.ModuleType("only_on_some_ranks")
    module.Thing = type("Thing", (), {"__module__": module.__name__})
    if fabric.global_rank != 2:
        sys.modules[module.__name__] = module
    for padding in (b"", bytes(10**6)):
        thing = (module.Thing(), padding) if fabric.is_global_zero else None
        for call in (
            lambda: fabric.broadcast(thing),  # noqa: B023
            lambda: fabric.all_gather_object(thing),  # noqa: B023
            lambda: fabric.gather_object(thing, dst=2),  # noqa: B023
            lambda: fabric.scatter_object([thing] * 3),  # noqa: B023
        ):
            with pytest.raises(SerializationError, match=r"rank 2 cannot unpickle.*only_on_some_ranks"):
                call()
    assert fabric.all_gather_object(fabric.global_rank) == [0, 1, 2]


class SignalsWhile:
    """Stands for a signal that arrives while it is pickled, or unpickled."""

    def __init__(self, stage):
        self.stage = stage

    def __reduce__(self):
        if self.stage == "pickled":
            signal.raise_signal(signal.SIGUSR2)
        return signal.raise_signal, (signal.SIGUSR2,)


@pytest.mark.parametrize("stage", ["pickled", "unpickled"])
def test_a_signal_handlers_error_is_not_blamed_on_the_object(stage):
    def work(fabric):
        signal.signal(signal.SIGUSR2, (lambda *_: {}["key"]) if fabric.is_global_zero else lambda *_: None)
        with pytest.raises(KeyError if fabric.is_global_zero else FabricoreError, match="key") as caught:
            fabric.all_gather_object(SignalsWhile(stage))
        assert "pickle" not in str(caught.value)

    cpu_fabric(2).launch(work)
