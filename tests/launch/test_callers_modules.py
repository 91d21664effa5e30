"""Ranks compute with what the caller has set in modules. The reference is the same function, called in the caller."""

import contextlib
import functools
import importlib
import os
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as all_modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.module_tracker import ModuleTracker

from fabricore.errors import SerializationError
from support import cpu_fabric, write_script

CONFIG = """
    import argparse, collections, concurrent.futures, dataclasses, logging, os, random, sys, threading, time, uuid
    import numpy as np, torch
    from os import environ

    RANK, PID, STARTED, TOKEN = os.environ.get("RANK"), os.getpid(), time.time_ns(), random.Random().random()
    SCALE, GONE, VERBOSE, NAMES, TAGS = 1, 1, RANK is None, [], {"a"}
    OPTIONS = {"lr": 1, "rank": RANK, "id": uuid.uuid4(), "nested": {"depth": 1}}
    PRESETS = {"small": {"width": 1}, "large": {"width": 2}}
    CURRENT, COUNTS, ARGS = PRESETS["small"], collections.Counter(), argparse.Namespace(lr=1, rank=RANK)
    MODEL, TABLE, MISSING = torch.nn.Linear(2, 2), np.zeros(3), object()
    LOCK, POOL, OUT, LOG = threading.Lock(), concurrent.futures.ThreadPoolExecutor(1), sys.stdout, logging.getLogger()

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        size: int = 1

    class Guarded:
        width = 4

        def __init__(self):
            self.lock, self.value = threading.Lock(), 1

        @staticmethod
        def static():
            return 1

        def forward(self):
            return 1

    def times(factor):
        return lambda x: x * factor

    def helper():
        return SCALE

    def count(seen=[]):
        seen.append(1)
        return len(seen)

    def cached():
        return 1

    FROZEN, GUARDED, DOUBLE = Frozen(), Guarded(), times(2)
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write_and_import(name, source):
        write_script(tmp_path, source, f"{name}.py")
        importlib.invalidate_caches()
        names.append(name)
        return importlib.import_module(name)

    yield write_and_import
    for name in names:
        sys.modules.pop(name, None)


def wrapped(function):
    return functools.wraps(function)(lambda *args: ("wrapped", function(*args)))


@pytest.mark.parametrize("is_imported_late", [False, True])
def test_every_kind_of_change_arrives_and_what_belongs_to_a_process_stays(imported, is_imported_late):
    def look(fabric, module):
        user, c = importlib.import_module("own_user"), importlib.import_module("own_config")
        values = [
            c.SCALE,
            hasattr(c, "GONE"),
            c.NEW is c.MISSING,
            c.VERBOSE,
            c.NAMES,
            {*c.TAGS} - {"a"},
            c.COUNTS,
            c.ARGS.lr,
        ]
        values += [c.OPTIONS["lr"], c.OPTIONS["nested"], c.PRESETS, c.CURRENT is c.PRESETS["large"], c.FROZEN]
        values += [c.MODEL(torch.ones(2)).tolist(), c.TABLE.tolist(), c.GUARDED.value, c.Guarded.width, c.DOUBLE(1)]
        values += [c.GUARDED.forward(), c.Guarded.static(), c.helper(), user.helper(), c.cached.cache_info().maxsize]
        values += [user.SCALE, user.NAMES is c.NAMES, user.COUNTS is c.COUNTS, c.POOL.submit(int).result(), c.count()]
        return repr(values), (c.RANK, c.OPTIONS["rank"], c.ARGS.rank, os.getpid() == c.PID), c.TOKEN, c.OPTIONS["id"]

    c = imported("own_config", CONFIG)
    user = imported("own_user", "from own_config import COUNTS, NAMES, SCALE, helper")
    vars(c).update(SCALE=2, VERBOSE="loud", NEW=c.MISSING, CURRENT=c.PRESETS["large"], FROZEN=c.Frozen(5))
    del c.GONE, c.OPTIONS["nested"]["depth"]
    c.NAMES.append("new"), c.TAGS.add("b"), c.COUNTS.update("aab"), c.POOL.submit(int).result(), c.count()
    c.OPTIONS["lr"] = c.ARGS.lr = c.TABLE[1] = c.GUARDED.value = c.Guarded.width = 7
    nn.init.constant_(c.MODEL.weight, 3)
    c.Guarded.forward, c.Guarded.static = wrapped(c.Guarded.forward), staticmethod(wrapped(c.Guarded.static))
    c.DOUBLE, c.helper, c.cached = c.times(3), wrapped(c.helper), functools.lru_cache(5)(c.cached)
    try:
        for _ in range(2):
            first, second = cpu_fabric().launch_all(look, None if is_imported_late else user)
            assert first[0] == second[0] == look(None, None)[0]
            assert (first[1], second[1]) == (("0", "0", "0", True), ("1", "1", "1", True))
            assert first[2] != second[2] and first[3] != second[3]
    finally:
        c.POOL.shutdown()


def test_patches_of_libraries_arrive_however_they_were_made():
    def look(fabric=None):
        from PIL import Image

        x = torch.tensor([-1.0])
        swapped = functional.softplus(torch.ones(1, requires_grad=True)), np.sum([2, 3])
        layers = nn.ReLU(), nn.Tanh(), nn.Softplus(), nn.Linear(1, 1), nn.ELU()
        return repr(
            [*(layer(x) for layer in layers), swapped, torch.sin(x), x.shout(), len(x.sketch()), time.ctime()]
        ), Image.MAX_IMAGE_PIXELS

    patches = [
        mock.patch.object(functional, "relu", functional.silu),
        mock.patch.object(nn, "Tanh", nn.Sigmoid),
        mock.patch.object(nn.Softplus, "forward", nn.Identity.forward),
        mock.patch("torch.nn.Linear.forward", autospec=True, return_value=3),
        mock.patch("torch.Tensor.sketch", create=True, return_value=mock.MagicMock(**{"__len__.return_value": 3})),
        mock.patch.object(nn.ELU, "forward", functools.partialmethod(wrapped(nn.ELU.forward))),
        mock.patch.object(torch, "sin", wrapped(torch.sin)),
        mock.patch.object(functional, "softplus", torch.no_grad()(functional.softplus)),
        mock.patch.object(np, "sum", np.prod),
        mock.patch.object(torch.Tensor, "shout", lambda self: "hey", create=True),
        mock.patch("time.ctime", side_effect=lambda: "noon"),
        mock.patch("PIL.Image.MAX_IMAGE_PIXELS", None),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        assert cpu_fabric().launch_all(look) == [look()] * 2
    assert cpu_fabric(1).launch(lambda _: (nn.Tanh.__name__, hasattr(torch.Tensor, "shout"))) == ("Tanh", False)


def test_an_import_that_patches_is_not_applied_twice_and_an_optimizer_is_no_patch(imported):
    optimizers = imported("own_optimizer", "import torch\nclass Own(torch.optim.SGD):\n    def step(self): return 1")
    optimizers.Own([torch.zeros(1)]), torch.optim.Adam([torch.zeros(1)])

    def look(fabric=None):
        importlib.import_module("own_fixes")
        steps = []
        optimizer = optimizers.Own([torch.zeros(1)])
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        return functional.relu(torch.ones(1)).item(), optimizer.step(), steps

    with mock.patch.object(functional, "relu", functional.relu):
        imported("own_fixes", "from torch.nn import functional as F\nold = F.relu\nF.relu = lambda x: 2 * old(x)")
        assert cpu_fabric(1).launch(look) == look() == (2, 1, [1])


def test_what_an_import_did_to_another_module_is_not_done_twice(imported):
    registry = imported("own_registry", "NAMES, COUNT = [], 0")
    imported("own_entry", "import own_registry\nown_registry.NAMES.append('entry')\nown_registry.COUNT += 1")

    def look(fabric):
        before = [*registry.NAMES, registry.COUNT]
        importlib.import_module("own_entry")
        return before, [*registry.NAMES, registry.COUNT]

    assert cpu_fabric(1).launch(look) == (["entry", 1], ["entry", 1])


HOOKS = """
    from torch.nn.modules.module import register_module_forward_hook

    HANDLE = register_module_forward_hook(lambda module, args, output: output + 1)
    register_module_forward_hook(lambda module, args, output: output + 10).remove()
"""


@pytest.mark.parametrize("is_imported_late", [False, True])
def test_global_hooks_and_plot_settings_arrive(imported, is_imported_late):
    import matplotlib as mpl

    calls = []

    def look(fabric, module):
        importlib.import_module("own_hooks")
        calls.clear()
        layer = nn.Linear(1, 1)
        output = layer(torch.ones(1, requires_grad=True))
        output.backward()
        torch.optim.SGD(layer.parameters(), 1).step()
        return output.item(), layer.weight.item(), calls[:], importlib.import_module("matplotlib").rcParams["font.size"]

    with imported("own_hooks", HOOKS).HANDLE, contextlib.ExitStack() as stack:
        for context in (
            all_modules.register_module_forward_pre_hook(lambda _, args: 2 * args[0]),
            all_modules.register_module_forward_hook(lambda _, args, kwargs, output: 3 * output, with_kwargs=True),
            all_modules.register_module_full_backward_pre_hook(lambda _, gradients: (5 * gradients[0],)),
            all_modules.register_module_parameter_registration_hook(lambda _, name, value: calls.append(name)),
            register_optimizer_step_pre_hook(lambda *_: calls.append("before")),
            register_optimizer_step_post_hook(lambda *_: calls.append("after")),
            ModuleTracker(),
            mpl.rc_context({"font.size": 33}),
        ):
            stack.enter_context(context)
        found = cpu_fabric().launch_all(look, None if is_imported_late else sys.modules["own_hooks"])
        assert found == [look(None, None)] * 2

        def look_without(fabric, handle):
            handle.remove(), importlib.import_module("own_hooks").HANDLE.remove()
            return look(fabric, None)

        with all_modules.register_module_forward_hook(lambda _, args, output: -output) as handle:
            assert cpu_fabric(1).launch(look_without, handle) == look_without(None, handle)


def test_lasting_ranks_follow_global_hooks_and_one_that_cannot_be_sent_is_an_error():
    def look(fabric):
        return nn.Identity()(torch.ones(1)).item()

    lock = threading.Lock()
    with cpu_fabric(1).start() as ranks:
        ranks.run(lambda _: bool(all_modules.register_module_forward_hook(lambda _, args, output: output + 1)))
        with all_modules.register_module_forward_hook(lambda _, args, output: 3 * output):
            assert ranks.run(look) == ranks.run(look) == 6
        refusal = pytest.raises(SerializationError, match=r"register_optimizer_step_pre_hook.*cannot be pickled")
        with register_optimizer_step_pre_hook(lambda *_: lock.acquire()), refusal:
            ranks.run(look)
        assert ranks.run(look) == 2


def test_a_librarys_table_may_differ_by_what_else_is_imported(imported, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    write_script(tmp_path / "site-packages", "TABLE = {}", "own_library.py")
    plugin = "import threading, own_library\nown_library.TABLE['plugin'] = threading.Lock()"
    write_script(tmp_path / "site-packages", plugin, "own_plugin.py")
    user = imported("own_user", "from own_library import TABLE\nOWN = {}")
    try:
        importlib.import_module("own_plugin")
        user.TABLE["size"] = 3
        assert cpu_fabric(1).launch(lambda fabric: user.TABLE) == {"size": 3}
        user.OWN["lock"] = threading.Lock()
        with pytest.raises(SerializationError, match=r"own_user\.OWN"):
            cpu_fabric(1).launch(lambda fabric: user.TABLE)
    finally:
        del sys.modules["own_library"], sys.modules["own_plugin"]


def test_what_cannot_be_sent_is_an_error_before_the_function_starts(imported, tmp_path):
    config, lock = imported("own_config", "CLIENT = None"), threading.Lock()

    def work(fabric):
        (tmp_path / "started").touch()
        return config.CLIENT

    with mock.patch.object(config, "CLIENT", lock):
        with pytest.raises(SerializationError, match=r"own_config\.CLIENT .*cannot be pickled.*popen"):
            cpu_fabric().launch(work)
        # Ranks that never import the module miss nothing.
        assert cpu_fabric(1).launch(lambda fabric: 1) == 1
    with mock.patch.object(nn.ReLU, "forward", lambda *_: lock), pytest.raises(TypeError, match=r"ReLU\.forward"):
        cpu_fabric().launch(work)
    assert not (tmp_path / "started").exists()


@pytest.mark.parametrize("evidence", ["an earlier launch", "bytecode", "the time of access"])
def test_an_edited_module_runs_in_its_edited_form(imported, tmp_path, monkeypatch, evidence):
    monkeypatch.setattr(sys, "dont_write_bytecode", evidence != "bytecode")
    config = imported("own_config", "EDITED, SET = 1, 1\ndef work(): return 'old'")
    user = imported("own_user", "from own_config import EDITED")
    if evidence == "an earlier launch":
        cpu_fabric(1).launch(lambda fabric: None)
    if evidence != "the time of access":
        config.SET = 5
    elif os.statvfs(tmp_path).f_flag & os.ST_NOATIME:
        pytest.skip("this file system keeps no times of access")
    time.sleep(0.02)
    write_script(tmp_path, "EDITED, SET, ADDED = 22, 1, 3\n\ndef work(): return 'new'", "own_config.py")
    found = cpu_fabric().launch(lambda fabric: (config.EDITED, user.EDITED, config.ADDED, config.work(), config.SET))
    assert found == (22, 22, 3, "new", config.SET)


def test_lasting_ranks_follow_changes_edits_and_the_environment(imported, tmp_path, monkeypatch):
    with cpu_fabric().start() as ranks:
        config = imported("own_config", "SIZE, SET, TABLE = 1, 1, {}\nclass Base: depth = 1")
        user = imported("own_user", "from own_config import SIZE, Base\nTWICE = 2 * SIZE\nclass Net(Base): pass")
        other = imported("own_other", "STATE = []")

        def look(fabric):
            other.STATE.append(1)
            return user.TWICE, user.Net.depth, config.SET, config.TABLE, os.getenv("FABRICORE_OWN"), len(other.STATE)

        config.SET = 2
        assert ranks.run_all(look) == [(2, 1, 2, {}, None, 1)] * 2
        config.SET = config.TABLE["key"] = 3
        monkeypatch.setenv("FABRICORE_OWN", "set")
        assert ranks.run_all(look) == [(2, 1, 3, {"key": 3}, "set", 2)] * 2
        write_script(tmp_path, "SIZE, SET, TABLE = 10, 1, {}\nclass Base: depth = 20", "own_config.py")
        monkeypatch.delenv("FABRICORE_OWN")
        assert ranks.run_all(look) == [(20, 20, 3, {"key": 3}, None, 3)] * 2


def test_lasting_ranks_follow_a_patch_and_its_end_also_past_a_failed_run(imported, tmp_path):
    config = imported("own_config", "CALLS = 0\ndef call():\n    global CALLS\n    CALLS += 1\n    return CALLS")
    imported("own_other", "")

    def look(fabric):
        importlib.import_module("own_other")
        return config.call(), config.CALLS

    with cpu_fabric(1).start() as ranks:
        with mock.patch.object(config, "call", wrapped(config.call)):
            assert ranks.run(look) == (("wrapped", 1), 1)
        assert ranks.run(look) == (2, 2)
        with mock.patch.object(config, "call", return_value="mocked"):
            write_script(tmp_path, "(", "own_other.py")
            with pytest.raises(SyntaxError):
                ranks.run(look)
            write_script(tmp_path, "()", "own_other.py")
            assert ranks.run(look) == ("mocked", 2)
        assert ranks.run(look) == (3, 3)
