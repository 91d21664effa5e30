"""Strategies: how ranks are started, how they talk, and how modules are wrapped and saved."""

if __name__ != "fabricore.strategies":
    raise ImportError("This folder installs as part of fabricore. Write `import fabricore.strategies` instead.")
