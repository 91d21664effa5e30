import runpy

import pytest

from support import ROOT


def test_follows_the_single_process_loss_curve():
    alone, together = runpy.run_path(str(ROOT / "docs/examples/contrastive.py"))["main"](devices=3, steps=20)
    assert together == pytest.approx(alone, rel=1e-9)
    assert together[-1] < 0.7 * together[0]
