"""The loaders and datasets of torchdata, litdata, Hugging Face and webdataset."""

import itertools
import warnings

import datasets
import litdata
import pytest
import torch
import webdataset
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from datasets.distributed import split_dataset_by_node
from lightning.fabric import Fabric as LightningFabric
from litdata.streaming import Cache
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from support import cpu_fabric

IGNORED = "This DataLoader will create|'set_vital' is deprecated|unclosed file"
pytestmark = [
    *(pytest.mark.filterwarnings(f"ignore:{text}") for text in IGNORED.split("|")),
    # webdataset and litdata leave files for the garbage collector to close.
    pytest.mark.filterwarnings("ignore:Exception ignored.*FileIO"),
]


def ids(batches):
    return [int(sample) for batch in batches for sample in (batch["id"] if isinstance(batch, dict) else batch)]


def on_ranks(devices, function, *args):
    """Forked ranks need not import the libraries again."""

    def run(fabric):
        warnings.filterwarnings("ignore", IGNORED)
        return function(fabric, *args)

    return cpu_fabric(devices, "ddp_fork" if devices > 1 else "auto").launch_all(run)


def check_resumes(fabric, make, path, points, **options):
    """Three epochs are the same with a checkpoint after so many steps. Returns this rank's samples in each."""

    def run(stop=None, resumes=False):
        torch.manual_seed(0)
        state = {"loader": fabric.setup_dataloaders(make(), **options)}
        seen = []
        if resumes:
            fabric.load(path, state)
        for epoch in range(state["loader"].epoch, 3):
            for batch in state["loader"]:
                seen.append((epoch, ids([batch])))
                if len(seen) == stop:
                    fabric.save(path, state)
                    return seen
        return seen

    unbroken = run()
    for point in points:
        assert run(stop=point) + run(resumes=True) == unbroken, point
    return [[sample for number, batch in unbroken if number == epoch for sample in batch] for epoch in range(3)]


def assert_each_once_and_reshuffled(by_rank, size):
    epochs = [list(itertools.chain(*parts)) for parts in zip(*by_rank, strict=True)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(size))] * 3
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize(("devices", "workers"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.slow_unless("-0")
def test_torchdata(tmp_path, devices, workers):
    def run(fabric, has_sampler):
        def make():
            sampler = StatefulDistributedSampler(range(12), devices, fabric.global_rank) if has_sampler else None
            return StatefulDataLoader(range(12), 2, shuffle=not has_sampler, sampler=sampler, num_workers=workers)

        return check_resumes(fabric, make, tmp_path / "last.pt", [1, 12 // devices // 2, 8])

    for has_sampler in (False, True):
        assert_each_once_and_reshuffled(on_ranks(devices, run, has_sampler), 12)


def test_torchdata_repeats_no_sample_after_a_resume():
    def run(fabric):
        for sampler in (None, StatefulDistributedSampler(range(7), shuffle=False)):
            before, after = (fabric.setup_dataloaders(StatefulDataLoader(range(7), 1, sampler=sampler)) for _ in "ab")
            fabric.gather_for_metrics(next(batches := iter(before)))
            after.load_state_dict(before.state_dict())
            for rest in (after, batches):
                assert ids(map(fabric.gather_for_metrics, rest)) == [2, 3, 4, 5, 6]

    on_ranks(2, run)


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("litdata"))
    cache = Cache(folder, chunk_size=4)
    for index in range(24):
        cache[index] = index
    cache.done()
    cache.merge()
    return folder


def lit_loader(chunks, workers=0, kind=litdata.StreamingDataLoader):
    return kind(litdata.StreamingDataset(chunks, shuffle=True), batch_size=2, num_workers=workers)


@pytest.mark.parametrize("kind", [litdata.StreamingDataLoader, DataLoader])
def test_litdata_gives_its_own_batches(chunks, kind):
    plain, loader = lit_loader(chunks, 0, kind), cpu_fabric(1, "auto").setup_dataloaders(lit_loader(chunks, 0, kind))
    assert (len(loader), ids(loader), ids(loader)) == (len(plain), ids(plain), ids(plain))


@pytest.mark.parametrize(
    ("devices", "workers", "kind", "replay"),
    [
        (1, 0, litdata.StreamingDataLoader, False),
        (1, 0, litdata.StreamingDataLoader, True),
        (1, 0, DataLoader, False),
        (2, 2, litdata.StreamingDataLoader, False),
    ],
)
@pytest.mark.slow_unless("1-0")
def test_litdata_resumes(chunks, tmp_path, devices, workers, kind, replay):
    def run(fabric):
        points = [24 // devices // 2, 14] if workers else [3, 12, 14]
        return check_resumes(
            fabric, lambda: lit_loader(chunks, workers, kind), tmp_path / "last.pt", points, replay=replay
        )

    assert_each_once_and_reshuffled(on_ranks(devices, run), 24)


@pytest.mark.filterwarnings("ignore:The `srun` command")
@pytest.mark.parametrize("library", ["torchdata", "litdata"])
def test_a_loader_resumes_from_lightnings_checkpoint(chunks, tmp_path, library):
    def make():
        return lit_loader(chunks) if library == "litdata" else StatefulDataLoader(range(24), 2, shuffle=True)

    peer, fabric = LightningFabric(accelerator="cpu", devices=1), cpu_fabric(1, "auto")
    theirs, ours = peer.setup_dataloaders(make()), fabric.setup_dataloaders(make())
    list(theirs)
    batches = iter(theirs)
    list(itertools.islice(batches, 5))
    peer.save(tmp_path / "last.pt", {"loader": theirs})
    fabric.load(tmp_path / "last.pt", {"loader": ours})
    assert [ids(ours), ids(ours)] == [ids(batches), ids(theirs)]


def hub_stream(size=24):
    return datasets.Dataset.from_dict({"id": list(range(size))}).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize(("devices", "workers"), [(1, 0), (1, 2), (2, 0)])
@pytest.mark.slow_unless("-0")
def test_hugging_face_streams(tmp_path, devices, workers):
    def run(fabric, shuffles):
        def make():
            stream = hub_stream().shuffle(0, buffer_size=8, max_buffer_input_shards=1) if shuffles else hub_stream()
            return DataLoader(stream, 2, num_workers=workers, persistent_workers=workers > 0)

        points = [3, 24 // devices // 2, 14]
        return check_resumes(fabric, make, tmp_path / "last.pt", points)

    assert_each_once_and_reshuffled(on_ranks(devices, run, True), 24)
    in_order = ids(DataLoader(hub_stream(), 2, num_workers=workers))
    assert on_ranks(devices, run, False) == [[in_order[rank::devices]] * 3 for rank in range(devices)]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_resume_loses_no_shuffle_buffer(kind):
    def make():
        stream = hub_stream(200).shuffle(0, buffer_size=30).map(lambda row: row)
        return cpu_fabric(1, "auto").setup_dataloaders(kind(stream, 10))

    before, after = make(), make()
    batches = iter(before)
    list(itertools.islice(batches, 5))
    after.load_state_dict(before.state_dict())
    assert ids(after) == ids(batches)


def test_a_hugging_face_stream_whose_epoch_the_user_holds_is_whole_after_the_resumed_epoch():
    before, after = (cpu_fabric(1, "auto").setup_dataloaders(DataLoader(hub_stream(), 4)) for _ in "ab")
    before.dataset.set_epoch(3)
    start = ids(itertools.islice(before, 2))
    after.load_state_dict(before.state_dict())
    assert start + ids(after) == ids(after) == ids(before)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("webdataset")
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=5, verbose=0) as writer:
        for index in range(13):
            writer.write({"__key__": str(index), "cls": index})
    return sorted(map(str, folder.iterdir()))


def web_stream(tars):
    stream = webdataset.WebDataset(tars, shardshuffle=False, nodesplitter=webdataset.split_by_node, empty_check=False)
    return stream.decode().map(lambda sample: sample["cls"])


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset_on_one_rank(tars, tmp_path, workers):
    def make():
        return DataLoader(web_stream(tars).batched(2, torch.tensor), None, num_workers=workers)

    assert check_resumes(cpu_fabric(1, "auto"), make, tmp_path / "last.pt", [3]) == [ids(make())] * 3


@pytest.mark.parametrize("library", ["webdataset", "datasets"])
def test_streams_that_divide_themselves_are_evaluated_whole(tars, library):
    def run(fabric):
        is_web = library == "webdataset"
        stream = web_stream(tars) if is_web else split_dataset_by_node(hub_stream(13), fabric.global_rank, 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            loaders = [fabric.setup_dataloaders(DataLoader(stream, 2), shard_iterable=asks) for asks in (False, True)]
        assert ["not divided again" in str(warning.message) for warning in caught] == [True] * fabric.is_global_zero
        return [sorted(ids(map(fabric.gather_for_metrics, fabric.lockstep(each, "longest")))) for each in loaders]

    assert on_ranks(2, run) == [[list(range(13))] * 2] * 2


@pytest.mark.parametrize("devices", [1, 2])
def test_the_padding_of_accelerates_stream_is_not_gathered(devices):
    def run(fabric):
        place = {"num_processes": devices, "process_index": fabric.global_rank}
        for size, options, batch_size, workers, divides in (
            (17, place, 4, 0, True),
            (22, place, 4, 1, False),
            (16, place, 4, 0, True),
            (3, place, 1, 0, True),
            (13, {**place, "split_batches": True}, 2, 0, True),
            (13, {}, 3, 0, True),
        ):
            stream = IterableDatasetShard(hub_stream(max(size, 4)).take(size), 4, **options)
            plain = DataLoader(stream, batch_size, num_workers=workers)
            loader = fabric.setup_dataloaders(plain, use_distributed_sampler=divides)
            for _ in range(2):
                assert sorted(ids(map(fabric.gather_for_metrics, loader))) == list(range(size)), (size, options)

    on_ranks(devices, run)


def test_a_loader_that_accelerate_has_prepared_is_refused():
    with pytest.raises(TypeError, match=r"DataLoaderShard only stands in.*plain one"):
        cpu_fabric(1, "auto").setup_dataloaders(DataLoaderShard(range(4)))
