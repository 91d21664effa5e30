"""The fork server imports installed packages ahead, unless a rank could tell. Each package notes who imported it."""

import importlib
import os
import sys

import pytest

import fabricore
from fabricore.launch.forkserver.client import idle_server_pid
from fabricore.launch.forkserver.reaper import parents
from fabricore.testing import assert_no_leaks
from support import cpu_fabric, is_alive, wait_until

HARMFUL = {
    "reads_rank": "VALUE = os.getenv('LOCAL_RANK')",
    "copies_variables": "VALUE = dict(os.environ).get('RANK')",
    "calls_getenv": "import ctypes; VALUE = bool(ctypes.CDLL(None).getenv(b'RANK'))",
    "asks_torch": "import torch.distributed as d; VALUE = d.get_rank() if d.is_initialized() else None",
    "depends_on_one": "from reads_rank import VALUE",
    "starts_thread": "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "opens_file": "FILE = open(os.devnull)",
    "sets_variable": "os.environ['SOME_OPTION'] = '1'",
    "sets_handler": "import signal; signal.signal(signal.SIGWINCH, print)",
    "seeds_torch": "import torch; torch.manual_seed(1)",
    "patches_torch": "import torch; torch.nn.Linear.extra_repr = lambda self: ''",
    "depends_on_a_patch": "import patches_torch",
    "imports_own": "import own",
    "dies_outside_ranks": "import sys; 'fabricore.launch.processes.worker' in sys.modules and os.getpgrp() != os.getpid() "
    "and os._exit(1)",
}
HARMLESS = """
import atexit, random, numpy
VALUE = os.environ.get("FABRICORE_FLAVOUR", "plain")
PYTHON, NUMPY, SEEDED = random.Random(), numpy.random.default_rng(), numpy.random.default_rng(1)
atexit.register(lambda: print("exit work"))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module, by default as an installed one. The test gets a fork server of its own."""
    for folder in ("site-packages", "project"):
        (tmp_path / folder).mkdir()
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fabricore.shutdown()

    def write(name, source="", folder="site-packages"):
        (tmp_path / folder / f"{name}.py").write_text(f"import os\nPID, VALUE = os.getpid(), None\n{source}\n")

    yield write
    fabricore.shutdown()


def look(*names):
    """For each rank, by module, whether it was preloaded and its value."""

    def run(fabric):
        modules = {name: importlib.import_module(name) for name in names}
        return {name: (os.getpid() != module.PID, module.VALUE) for name, module in modules.items()}

    with assert_no_leaks():
        return cpu_fabric().launch_all(run)


def warm(*names):
    """What the ranks find once the last module is preloaded."""
    return wait_until(lambda: (found := look(*names))[0][names[-1]][0] and found)


@pytest.mark.filterwarnings("ignore:The ranks start without")
def test_only_harmless_installed_packages_are_kept(write, capsys):
    for name, source in {**HARMFUL, "harmless": HARMLESS}.items():
        write(name, source)
    write("own", folder="project")
    for rank, found in enumerate(warm(*HARMFUL, "own", "harmless")):
        assert [name for name, (is_preloaded, _) in found.items() if is_preloaded] == ["harmless"]
        readers = ("reads_rank", "copies_variables", "asks_torch", "depends_on_one")
        assert [int(found[name][1]) for name in readers] == [rank] * 4

    def draw(fabric):
        import harmless

        assert os.getpid() != harmless.PID
        return harmless.PYTHON.random(), harmless.NUMPY.random(), harmless.SEEDED.random()

    capsys.readouterr()
    assert [first == second for first, second in zip(*cpu_fabric().launch_all(draw), strict=True)] == [0, 0, 1]
    assert capsys.readouterr().out == "exit work\n" * 2

    # A function that imports nothing runs as it would without any of this.
    assert cpu_fabric().launch(lambda _: (os.getppid(), "harmless" in sys.modules)) == (idle_server_pid(), False)
    (warm_server,) = [pid for pid, parent in parents().items() if parent == idle_server_pid()]
    fabricore.shutdown()
    assert not is_alive(warm_server)


def test_what_has_changed_is_imported_afresh(write, tmp_path, monkeypatch):
    def values():
        return [found["package"][1] for found in look("package")]

    write("package", HARMLESS)
    warm("package")
    monkeypatch.setenv("FABRICORE_FLAVOUR", "sweet")
    assert values() == ["sweet"] * 2
    warm("package")
    write("package", "try: from extra import VALUE\nexcept ImportError: VALUE = 'upgraded'")
    assert values() == ["upgraded"] * 2
    warm("package")
    write("extra", "VALUE = os.environ.get('OPTION', 'extra')")
    assert values() == ["extra"] * 2
    warm("package")
    write("package", "VALUE = 'own'", folder="project")
    assert values() == ["own"] * 2
    (tmp_path / "project" / "package.py").unlink()
    warm("package")

    def set_and_import(fabric):
        os.environ["OPTION"] = str(fabric.global_rank)
        return importlib.import_module("package").VALUE

    assert cpu_fabric().launch_all(set_and_import) == ["0", "1"]


def test_no_launch_waits_for_an_import_that_hangs(write, tmp_path):
    started = tmp_path / "started"
    write("slow", f"import time\nif os.getpgrp() != PID: open({str(started)!r}, 'w').close(); time.sleep(1000)")
    look("slow")
    wait_until(started.exists)
    assert [look("slow")[0]["slow"][0] for _ in range(2)] == [False, False]


def test_the_variable_chooses(write, monkeypatch):
    write("own", "VALUE = 1", folder="project")
    write("reads_rank", HARMFUL["reads_rank"])
    monkeypatch.setenv("FABRICORE_PRELOAD", "own, reads_rank,absent")
    with pytest.warns(UserWarning, match="FABRICORE_PRELOAD") as caught:
        assert look("own", "reads_rank")[1] == {"own": (True, 1), "reads_rank": (False, "1")}
    assert [str(warning.message).partition("because ")[2][:32] for warning in caught] == [
        "it reads LOCAL_RANK.",
        "it raises ModuleNotFoundError: N",
    ]
    write("own", "VALUE = 'edited'", folder="project")
    assert look("own")[0]["own"] == (True, "edited")

    write("harmless")
    monkeypatch.setenv("FABRICORE_PRELOAD", "none")
    assert [look("harmless")[0]["harmless"][0] for _ in range(3)] == [False] * 3
    assert idle_server_pid() not in parents().values()
    monkeypatch.setenv("FABRICORE_PRELOAD", "my-package")
    with pytest.raises(ValueError, match="FABRICORE_PRELOAD must be"):
        look()
