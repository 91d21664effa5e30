"""Loader states that released versions have written go on with the samples that were left."""

import warnings

import pytest
from data.stored import version_2

from support import cpu_fabric

IGNORED = (
    "This DataLoader will create|'set_vital' is deprecated|unclosed file|An iterable dataset is not|The state of a sh"
)
pytestmark = [
    *(pytest.mark.filterwarnings(f"ignore:{text}") for text in IGNORED.split("|")),
    pytest.mark.filterwarnings("ignore:Exception ignored.*FileIO"),
]


@pytest.fixture(scope="module")
def stored():
    return version_2.read()


def resume_each(fabric, loaders, stored):
    warnings.filterwarnings("ignore", IGNORED)
    for name, (make, options) in loaders.items():
        for point in version_2.POINTS:
            record, loader = stored[name, point], fabric.setup_dataloaders(make(), **options)
            if name == "datasets, shuffled":
                loader = fabric.setup_dataloaders(make(), **options, replay=True)
            loader.load_state_dict(record["loader"])
            fabric.rng.load_state_dict(record["rng"])
            assert loader.epoch == 1 + (point == "end"), (name, point)
            if point != "end":
                left = [version_2.rows(batch) for batch in loader if version_2.noise()]
                assert left == record["left"][fabric.global_rank], (name, point)


@pytest.mark.parametrize("devices", [1, 2])
def test_version_2(stored, tmp_path, devices):
    def run(fabric):
        place = fabric.global_rank, devices
        resume_each(
            fabric, version_2.own_loaders(*place) | version_2.library_loaders(*place, tmp_path), stored[devices]
        )

    version_2.write_datasets(tmp_path)
    cpu_fabric(devices, "ddp_fork" if devices > 1 else "auto").launch(run)
