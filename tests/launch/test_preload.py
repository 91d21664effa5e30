"""The fork server imports listed packages ahead, and otherwise no launch depends on an earlier one."""

import importlib
import logging
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import fabricore
from support import cpu_fabric


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module, by default as an installed one. Each notes the process that imported it."""
    for folder in ("site-packages", "project"):
        (tmp_path / folder).mkdir()
        monkeypatch.syspath_prepend(tmp_path / folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source="", folder="site-packages"):
        (tmp_path / folder / f"{name}.py").write_text(f"import os\nPID, VALUE = os.getpid(), None\n{source}\n")

    return write


def look(name):
    """For each rank, whether the module was preloaded, and its value."""

    def run(fabric):
        module = importlib.import_module(name)
        return os.getpid() != module.PID, module.VALUE

    return cpu_fabric().launch_all(run)


def test_a_package_that_is_not_listed_is_imported_by_every_rank_every_time(write, tmp_path):
    write("reader", f"import pathlib\nVALUE = pathlib.Path({str(tmp_path / 'data')!r}).read_text()")
    for text in "abc":
        (tmp_path / "data").write_text(text)
        assert look("reader") == [(False, text)] * 2


@pytest.mark.slow
def test_transformers_is_imported_ahead_unless_the_ranks_set_its_variables():
    def run(fabric, home, imports_trainer):
        os.environ.update({"HF_HOME": home} if home else {})
        transformers = importlib.import_module("transformers")
        was_there = "transformers.trainer" in sys.modules
        # This imports datasets, which reads the variable too.
        assert not imports_trainer or transformers.Trainer
        homes = [
            sys.modules["huggingface_hub"].constants.HF_HOME,
            importlib.import_module("datasets").config.HF_CACHE_HOME,
        ]
        # The logger does not propagate, so pytest adds handlers of its own if the caller has imported transformers.
        assert [type(each) for each in logging.getLogger("transformers").handlers].count(logging.StreamHandler) == 1
        return was_there, homes, transformers.utils.is_torch_available()

    fabricore.shutdown()
    was_there, usual, _ = cpu_fabric(1).launch(run, None, True)
    assert not was_there
    assert cpu_fabric(1).launch(run, "other", True) == (False, ["other"] * 2, True)
    with mock.patch("transformers.utils.is_torch_available", lambda: "patched"):
        assert cpu_fabric(1).launch(run, None, False) == (True, usual, "patched")
    fabricore.shutdown()


@pytest.mark.slow
def test_the_variable_chooses(write, monkeypatch):
    write("own", "VALUE = 1", folder="project")
    monkeypatch.setenv("FABRICORE_PRELOAD", "own, absent")
    with pytest.warns(UserWarning, match="FABRICORE_PRELOAD names absent.*ModuleNotFoundError"):
        assert look("own") == [(True, 1)] * 2
    assert look("own") == [(True, 1)] * 2
    write("own", "VALUE = 'edited'", folder="project")
    with pytest.warns(UserWarning, match="absent"):
        assert look("own") == [(True, "edited")] * 2

    write("threaded", "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()")
    monkeypatch.setenv("FABRICORE_PRELOAD", "threaded")
    with pytest.warns(UserWarning, match="started a thread"):
        assert look("threaded") == [(False, None)] * 2
    monkeypatch.setenv("FABRICORE_PRELOAD", "my-package")
    with pytest.raises(ValueError, match="FABRICORE_PRELOAD must be"):
        look("own")


def test_limits_and_niceness_are_those_of_this_launch():
    def settings(fabric=None):
        return resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)

    def launch_nicely():
        # On Linux this holds for the thread alone.
        os.nice(3)
        return cpu_fabric(1).launch(settings), settings()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert cpu_fabric(1).launch(settings) == settings()
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, limits[1]))
    try:
        with ThreadPoolExecutor(1) as pool:
            on_rank, here = pool.submit(launch_nicely).result()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert on_rank == here != settings() == cpu_fabric(1).launch(settings)
