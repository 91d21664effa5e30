import runpy

from support import ROOT


def test_finds_the_flower_and_draws_it(tmp_path):
    from matplotlib.image import imread

    main = runpy.run_path(str(ROOT / "docs/examples/segmentation.py"))["main"]
    assert main(devices=2, steps=25, shrink=12, out=tmp_path / "result.png") > 0.8
    assert imread(tmp_path / "result.png").shape[:2] == (300, 1200)
