"""Capturing on a rank: its own `capsys`, `caplog` and `recwarn`, and its warnings for pytest's summary."""

import contextlib
import logging
import pickle
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from _pytest.capture import CaptureManager
from _pytest.logging import LogCaptureHandler, caplog_handler_key, caplog_records_key, catching_logs

from fabricore.serialization.classes import find_in
from fabricore.testing.fixtures import pickled_as

_KINDS = (pytest.CaptureFixture, pytest.LogCaptureFixture, pytest.WarningsRecorder)


class Captures:
    """A test's capturing fixtures. A rank restarts the very objects, since other fixtures' values may hold them."""

    def __init__(self, values: Iterable[Any]) -> None:
        found = {id(value): value for value in values if isinstance(value, _KINDS)}
        self._fixtures = [(fixture, _settings_of(fixture)) for fixture in found.values()]

    @contextlib.contextmanager
    def pickled_empty(self) -> Iterator[None]:
        """A block in which the fixtures are pickled without their state, which leads to all of pytest."""
        with contextlib.ExitStack() as stack:
            for fixture, _ in self._fixtures:
                stack.enter_context(pickled_as(fixture, object.__new__, (type(fixture),)))
            yield

    def start(self, stack: contextlib.ExitStack) -> None:
        """On a rank: capture what this process does, until `stack` closes."""
        for fixture, settings in self._fixtures:
            if isinstance(fixture, pytest.CaptureFixture):
                _capture_output(fixture, settings, stack)
            elif isinstance(fixture, pytest.LogCaptureFixture):
                _capture_logs(fixture, settings, stack)
            else:
                pytest.WarningsRecorder.__init__(fixture, _ispytest=True)
                stack.enter_context(fixture)
                warnings.simplefilter("default")


def _settings_of(fixture: Any) -> dict[str, Any]:
    if isinstance(fixture, pytest.CaptureFixture):
        return {**vars(fixture), "request": None, "_capture": None}
    if isinstance(fixture, pytest.LogCaptureFixture):
        formatter = fixture.handler.formatter or logging.Formatter()
        return {"level": fixture.handler.level, "format": (formatter._fmt, formatter.datefmt)}
    return {}


def _capture_output(fixture: Any, settings: dict[str, Any], stack: contextlib.ExitStack) -> None:
    # `disabled()` asks the request for this manager.
    manager = CaptureManager("no")
    manager.set_fixture(fixture)
    plugins = SimpleNamespace(getplugin=lambda name: manager)
    vars(fixture).update(settings, request=SimpleNamespace(config=SimpleNamespace(pluginmanager=plugins)))
    fixture._start()
    # This passes on what the test has not read.
    stack.callback(fixture.close)


def _capture_logs(fixture: Any, settings: dict[str, Any], stack: contextlib.ExitStack) -> None:
    handler, stash = LogCaptureHandler(), pytest.Stash()
    handler.setLevel(settings["level"])
    handler.setFormatter(logging.Formatter(*settings["format"]))
    stash[caplog_handler_key], stash[caplog_records_key] = handler, {"call": handler.records}
    fixture.__init__(SimpleNamespace(stash=stash), _ispytest=True)
    stack.enter_context(catching_logs(handler))


@contextlib.contextmanager
def warnings_written_to(file: Path) -> Iterator[None]:
    """On a rank: write each warning that passes the filters at once, so that it outlives a crash."""
    written = set()

    def write(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        record = (str(message), category.__module__, category.__qualname__, filename, lineno)
        if record not in written:
            written.add(record)
            with file.open("ab") as stream:
                pickle.dump(record, stream)

    previous, warnings.showwarning = warnings.showwarning, write  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = previous


def show_warnings(files: Iterable[Path]) -> None:
    """In pytest's process: show each of the ranks' warnings once. The ranks have applied the filters already."""
    records: dict[tuple[str, str, str, str, int], None] = {}
    for file in files:
        with file.open("rb") as stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                records[pickle.load(stream)] = None
    for text, module, name, filename, lineno in records:
        category: Any = find_in(module, name) or type(name.rpartition(".")[2], (Warning,), {"__module__": module})
        # A category's `__init__` may take other arguments than the text.
        warnings.showwarning(category.__new__(category, text), category, filename, lineno)
