"""Measuring the ranks with coverage.py, if the caller is being measured in a way that expects several data files."""

import atexit
import os
import sys
from dataclasses import dataclass
from typing import Any

# These describe a whole run, and would be false alarms for one rank's part of it.
_WARNINGS_OF_A_RUN = ["already-imported", "module-not-imported", "module-not-measured", "no-data-collected"]


@dataclass(frozen=True)
class Measurement:
    """The caller's settings. Each rank writes a data file beside the caller's, which pytest-cov then combines."""

    settings: dict[str, Any]
    # What relative paths in the settings start from. A test may have changed the working directory since.
    directory: str

    @classmethod
    def capture(cls) -> "Measurement | None":
        """`None` unless coverage runs in parallel mode, as it does under `pytest --cov` and `coverage run -p`."""
        library: Any = sys.modules.get("coverage")
        running = library.Coverage.current() if hasattr(library, "Coverage") else None
        if running is None or not running.config.parallel:
            return None
        return cls(dict(vars(running.config)), library.files.relative_directory())

    def start(self) -> None:
        """Measure this process until its exit work."""
        from coverage import Coverage

        measurement = Coverage(config_file=False, data_suffix=True)
        config = measurement.config
        vars(config).update(self.settings)
        config.data_file = os.path.join(self.directory, config.data_file)
        config.disable_warnings = [*config.disable_warnings, *_WARNINGS_OF_A_RUN]
        # A rank does its exit work after SIGTERM too, and has its own handler.
        config.sigterm = False
        here = os.open(".", os.O_RDONLY)
        try:
            os.chdir(self.directory)
            measurement.start()
        finally:
            os.fchdir(here)
            os.close(here)
        # Exit functions run in reverse.
        atexit.register(measurement.save)
        atexit.register(measurement.stop)
