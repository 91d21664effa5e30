"""What goes through a call is freed with its last reference. A cycle would hold memory and loader workers."""

import gc
import weakref

import pytest
import torch

CALLS = {
    "save": lambda fabric, path, state: fabric.save(path, state),
    "background save": lambda fabric, path, state: fabric.save(path, state, blocking=False).result(),
    "load": lambda fabric, path, state: fabric.load(path, state),
    "all_reduce": lambda fabric, path, state: fabric.all_reduce(state),
    "all_gather": lambda fabric, path, state: fabric.all_gather(state),
    "all_gather_object": lambda fabric, path, state: fabric.all_gather_object(state),
    "broadcast": lambda fabric, path, state: fabric.broadcast(state),
    "to_device": lambda fabric, path, state: fabric.to_device(state),
}


@pytest.mark.distributed(world_size=[1, 2])
def test_no_call_keeps_its_arguments_for_the_garbage_collector(fabric, tmp_path):
    gc.disable()
    kept = []
    for name, call in CALLS.items():
        state = {"values": [torch.ones(3)]}
        reference = weakref.ref(state["values"][0])
        result = call(fabric, tmp_path / "state.pt", state)
        del state, result
        if reference() is not None:
            kept.append(name)
    assert kept == []
