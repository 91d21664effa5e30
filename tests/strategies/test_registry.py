import os
import pickle

import pytest

from fabricore import Fabric, register_strategy
from fabricore.strategies import DDPStrategy, SingleDeviceStrategy, Strategy, available_strategies, registry
from support import cpu_fabric, free_port


class Bare(Strategy):
    def __init__(self):
        self.note = "no call of super"


def test_a_registered_name(monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    register_strategy("bare", Bare)
    register_strategy("bare", Bare)
    assert (
        cpu_fabric(strategy="bare").launch(lambda f: f.all_gather_object(f.strategy.note)) == ["no call of super"] * 2
    )
    with pytest.raises(ValueError, match="override=True"):
        register_strategy("ddp", Bare)
    register_strategy("broken", int)
    with pytest.raises(TypeError, match="not a Strategy"):
        Fabric(strategy="broken")


def test_a_name_from_another_package(tmp_path, monkeypatch):
    (tmp_path / "plugin_package.py").write_text(
        "from fabricore.strategies import DDPStrategy\nclass Mine(DDPStrategy): ..."
    )
    information = tmp_path / "plugin_package-1.dist-info"
    information.mkdir()
    (information / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin-package\nVersion: 1\n")
    (information / "entry_points.txt").write_text("[fabricore.strategies]\nmine = plugin_package:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "mine" in available_strategies()
    assert cpu_fabric(strategy="mine").launch(lambda fabric: type(fabric.strategy).__name__) == "Mine"


@pytest.mark.distributed
def test_a_strategy_works_without_a_fabric(fabric):
    os.environ["MASTER_PORT"] = str(fabric.broadcast(free_port()))
    fabric.teardown()
    strategy = pickle.loads(pickle.dumps(DDPStrategy(process_group_backend="gloo", timeout=30)))
    for _ in range(2):
        strategy.setup_environment()
        assert strategy.all_gather_object(strategy.global_rank) == [0, 1]
        strategy.teardown()
        strategy.teardown()
        assert not strategy.collective.is_initialized()
    assert SingleDeviceStrategy().all_gather(1).tolist() == [1]
