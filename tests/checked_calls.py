"""Every collective as a function of `(fabric, length, root)` that makes one call and checks its result."""

import torch


def mine(fabric, length):
    return torch.full((length,), float(fabric.global_rank))


def each(fabric, length):
    return [torch.full((length,), float(fabric.global_rank + rank)) for rank in range(fabric.world_size)]


def values(tensors):
    assert all(tensor.min() == tensor.max() for tensor in tensors)
    return [tensor[0].item() for tensor in tensors]


def checked(call):
    def run(fabric, length, root):
        me, ranks = fabric.global_rank, list(range(fabric.world_size))
        tensors, expected = call(fabric, fabric.strategy.collective, me, ranks, length, root)
        assert values(tensors) == expected

    return run


def send(f, c, me, ranks, n, root):
    if me != root:
        return [c.recv(mine(f, n), root)], [root]
    for rank in ranks:
        if rank != root:
            c.send(mine(f, n), rank)
    return [], []


def exchange(f, c, me, ranks, n, root):
    left, right = ranks[me - 1], (me + 1) % len(ranks)
    return list(c.exchange({right: mine(f, n)}, {left: mine(f, n)}).values()), [left]


_CALLS = {
    "barrier": lambda f, c, me, ranks, n, root: (f.barrier() or [], []),
    "monitored_barrier": lambda f, c, me, ranks, n, root: (f.monitored_barrier() or [], []),
    "broadcast": lambda f, c, me, ranks, n, root: ([c.broadcast(mine(f, n), root)], [root]),
    "all_reduce": lambda f, c, me, ranks, n, root: ([c.all_reduce(mine(f, n))], [sum(ranks)]),
    "reduce": lambda f, c, me, ranks, n, root: ([c.reduce(mine(f, n), root)], [sum(ranks) if me == root else me]),
    "all_gather": lambda f, c, me, ranks, n, root: (c.all_gather(each(f, n), mine(f, n)), ranks),
    "gather": lambda f, c, me, ranks, n, root: (
        c.gather(mine(f, n), each(f, n), root),
        [r + me * (me != root) for r in ranks],
    ),
    "scatter": lambda f, c, me, ranks, n, root: ([c.scatter(mine(f, n), each(f, n), root)], [root + me]),
    "reduce_scatter": lambda f, c, me, ranks, n, root: (
        [c.reduce_scatter(mine(f, n), each(f, n))],
        [sum(ranks) + me * len(ranks)],
    ),
    "all_to_all": lambda f, c, me, ranks, n, root: (
        c.all_to_all([-t for t in each(f, n)], each(f, n)),
        [me + r for r in ranks],
    ),
    "send": send,
    "exchange": exchange,
    "all_gather_object": lambda f, c, me, ranks, n, root: (f.all_gather_object(mine(f, n)), ranks),
    "gather_object": lambda f, c, me, ranks, n, root: (f.gather_object(mine(f, n), root) or [], ranks * (me == root)),
    "broadcast_object": lambda f, c, me, ranks, n, root: ([f.broadcast(mine(f, n), root)], [root]),
    "scatter_object": lambda f, c, me, ranks, n, root: ([f.scatter_object(each(f, n), root)], [root + me]),
}
COLLECTIVES = {name: checked(call) for name, call in _CALLS.items()}
