"""Letting a rank's debugger use the terminal that pytest captures."""

import pytest

from fabricore.launch.console.host import Host

_POST_MORTEM_PLUGIN = "pdbinvoke"  # pytest's name for what `--pdb` adds.


class PytestHost(Host):
    """It is also a plugin, which keeps `--pdb` from opening in pytest's process for a failure that a rank has shown."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._had_post_mortem = False
        self._withheld: object = None

    def enter_debugger(self, is_post_mortem: bool) -> None:
        import pdb

        self._had_post_mortem |= is_post_mortem
        if (capture := self._config.pluginmanager.getplugin("capturemanager")) is not None:
            capture.suspend(in_=True)
        print()
        # pytest-timeout and the fault handler stop their timers.
        self._config.hook.pytest_enter_pdb(config=self._config, pdb=pdb.Pdb())

    def leave_debugger(self) -> None:
        if (capture := self._config.pluginmanager.getplugin("capturemanager")) is not None:
            capture.resume()

    def quit_error(self, is_post_mortem: bool) -> BaseException:
        return pytest.exit.Exception("Quitting debugger")

    def pytest_runtest_logreport(self) -> None:
        """pytest calls this after each phase of a test, just before it opens pdb for a failure in that phase."""
        plugins = self._config.pluginmanager
        if self._withheld is not None:
            plugins.register(self._withheld, _POST_MORTEM_PLUGIN)
        is_shown = self._had_post_mortem and plugins.has_plugin(_POST_MORTEM_PLUGIN)
        self._withheld = plugins.unregister(name=_POST_MORTEM_PLUGIN) if is_shown else None
        self._had_post_mortem = False
