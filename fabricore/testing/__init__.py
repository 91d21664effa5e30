"""Testing code that uses fabricore. The `distributed` marker comes with the pytest plugin, and needs no import."""

from fabricore.testing.leaks import assert_no_leaks

__all__ = ["assert_no_leaks"]
