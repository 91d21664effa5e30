"""Loader states that released versions have written go on with the samples that were left."""

import warnings
from collections import Counter

import pytest
from data.stored import version_2

from fabricore.errors import UsageError
from support import cpu_fabric

IGNORED = "This DataLoader will create|'set_vital' is deprecated|unclosed file|The random state was saved"
pytestmark = [
    *(pytest.mark.filterwarnings(f"ignore:{text}") for text in IGNORED.split("|")),
    pytest.mark.filterwarnings("ignore:Exception ignored.*FileIO"),
]

# On 2 ranks that version padded these, or gave all ranks the same random numbers, or did not divide.
OTHER_BATCHES = {"shuffled", "shuffled, odd size", "shuffled, drop_last", "stream, read by every rank"}
# Each rank has samples of its own, or only the loader knows where it was.
NEED_THE_SAME_RANKS = ("not divided", "each rank", "every rank", "stream, subclass", "split", "litdata", "webdataset")
OWN_STATE = ("torchdata", "torchdata, workers")


@pytest.fixture(scope="module")
def stored():
    return version_2.read()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    version_2.write_datasets(folder := tmp_path_factory.mktemp("datasets"))
    return folder


def on_each_loader(devices, folder, stored, points, check):
    def run(fabric):
        warnings.filterwarnings("ignore", IGNORED)
        place = fabric.global_rank, devices
        for name, (make, options) in (
            version_2.own_loaders(*place) | version_2.library_loaders(*place, folder)
        ).items():
            for point in points:
                record, loader = stored[name, point], fabric.setup_dataloaders(make(), **options)
                loader.load_state_dict(record["loader"])
                fabric.rng.load_state_dict(record["rng"])
                if point == 2:
                    # The state may be saved again before the epoch goes on.
                    loader.load_state_dict(loader.state_dict())
                assert loader.epoch == 1 + (point == "end"), (name, point)
                check(fabric, name, point, record, loader)

    cpu_fabric(devices, "ddp_fork" if devices > 1 else "auto").launch(run)


def read(fabric, loader):
    """This rank's batches, and the samples of all ranks."""
    batches, samples = [], []
    for batch in loader:
        version_2.noise()
        batches.append(version_2.rows(batch))
        samples += map(int, fabric.gather_for_metrics(batches[-1]))
    return batches, samples


def samples_in(by_rank):
    return Counter(int(sample) for batches in by_rank for batch in batches for sample in batch)


def were_left(name, record):
    return sorted(samples_in(record["left"]).keys() - samples_in(record["seen"]).keys())


@pytest.mark.parametrize("devices", [1, 2])
def test_version_2(stored, folder, devices):
    def check(fabric, name, point, record, loader):
        batches, samples = read(fabric, loader)
        if point == "end":
            assert len(set(samples)) >= len(samples_in(record["seen"])) - 2 * ("drop_last" in name), name
        elif devices > 1 and name in OTHER_BATCHES:
            left = were_left(name, record)
            assert sorted(samples) == left or ("drop_last" in name and set(samples) < set(left)), (name, point)
        else:
            assert batches == record["left"][fabric.global_rank], (name, point)

    on_each_loader(devices, folder, stored[devices], version_2.POINTS, check)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
@pytest.mark.slow_unless("2-1")
def test_version_2_on_another_world_size(stored, folder, before, after):
    def check(fabric, name, point, record, loader):
        if any(text in name for text in NEED_THE_SAME_RANKS) and (before, name) != (1, "stream, read by every rank"):
            with pytest.raises(UsageError, match="Resume with the saved world size"):
                next(iter(loader))
        elif name in ("subclass that reads ahead", "subclass with state") or (before == 1 and name in OWN_STATE):
            with pytest.raises(UsageError, match="samples that are left are not known"):
                next(iter(loader))
        elif "drop_last" not in name:
            assert sorted(read(fabric, loader)[1]) == were_left(name, record), name

    on_each_loader(after, folder, stored[before], [2], check)
