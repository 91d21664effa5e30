"""Never silently wrong: a rule must be right, or gather, also for overloads that it was not written for."""

import random

import pytest
import torch
from torch.testing import assert_close

from fabricore.spatial import shard
from fabricore.spatial.tensor import _rules, name_of
from strips import draw, whole

ARGUMENTS = [
    lambda x, y: ((x,), {}),
    lambda x, y: ((x, y), {}),
    lambda x, y: ((x, whole(y)[0]), {}),
    lambda x, y: ((whole(y), x), {}),
    lambda x, y: ((x, 1), {}),
    lambda x, y: ((x, 2), {}),
    lambda x, y: ((x, -1), {}),
    lambda x, y: ((x, 1, 2), {}),
    lambda x, y: ((x, 2, 1, 1), {}),
    lambda x, y: ((x, -1, True), {}),
    lambda x, y: ((x, (1, 3)), {}),
    lambda x, y: ((x,), {"dim": -1}),
    lambda x, y: ((x,), {"dim": 0, "keepdim": True}),
    lambda x, y: ((x,), {"axis": 1}),
    lambda x, y: ((), {"input": x}),
    lambda x, y: ((x, y), {"out": torch.zeros_like(x.detach())}),
    lambda x, y: (([x, y],), {}),
    lambda x, y: (([x, y], -1), {}),
]
# Their results are random, undefined, or about memory.
UNLIKE = (
    "rand dropout rrelu bernoulli poisson uniform normal_ exponential empty stride storage data_ptr dim_order".split()
)


def results_of(function, arguments, place):
    x, y = (
        place(draw(2, 4, 3, 2 + 3 * (arguments is ARGUMENTS[0]), seed=s).sigmoid()).requires_grad_() for s in (0, 1)
    )
    changeable = x * 1
    args, kwargs = arguments(changeable, y.detach())
    result = function(*args, **kwargs)
    results = [whole(item) for item in (result if isinstance(result, tuple | list) else [result])]
    results += [whole(changeable), whole(kwargs.get("out"))]
    floats = [item for item in results if isinstance(item, torch.Tensor) and item.requires_grad]
    loss = sum((item.real * draw(*item.shape, seed=2)).sum() for item in [*floats, whole(x)])
    return [item for item in results if isinstance(item, torch.Tensor | int | float)], whole(
        torch.autograd.grad(loss, x)[0]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.distributed(world_size=3)
def test_rules_are_right_for_any_arguments_that_torch_takes(fabric):
    by_handler = {}
    for function, found in _rules.items():
        if function is not None and not found.is_silent and not any(word in name_of(function) for word in UNLIKE):
            by_handler.setdefault(found.handler, []).append(function)
    rng, compared = random.Random(0), 0
    for functions in by_handler.values():
        for function in rng.sample(functions, min(len(functions), 3)):
            for index, arguments in enumerate(ARGUMENTS):
                try:
                    expected = results_of(function, arguments, lambda tensor: tensor)
                except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
                    continue
                compared += 1
                found, label = results_of(function, arguments, shard), f"{name_of(function)}, arguments {index}"
                assert_close(found, expected, equal_nan=True, msg=lambda text, label=label: f"{label}: {text}")
    assert compared > 100
