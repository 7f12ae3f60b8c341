import os
import signal
import socket
import time
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

import feedline as fl
from feedline.storage import blocks, rank_channel, transaction
from feedline.storage.remote.client import parse_location
from feedline.storage.remote.commit_compaction import compact_remote_store
from tests.cli.helpers import encode_image, write_json_lines
from tests.storage.remote.helpers import create_rows, list_keys, read_ids
from tests.support.helpers import run_torchrun
from tests.support.rank_pool import get_forkserver_context, run_on_ranks


class Squares(torch.utils.data.Dataset):
    def __init__(self, start=0, create_noise=lambda: float(torch.rand(()))):
        self.start, self.create_noise = start, create_noise

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"id": self.start + index, "label": index % 2, "noise": self.create_noise()}


@pytest.fixture(params=["directory", "bucket"])
def root(request, minio, bucket_url, tmp_path):
    return str(tmp_path) if request.param == "directory" else bucket_url


@pytest.fixture
def environment(minio):
    return minio.environment


def get_ids(store):
    return [int(sample["id"]) for sample in store]


def count_files(store):
    return len(store.source.entry.files)


@pytest.mark.parametrize("root", ["directory", pytest.param("bucket", marks=pytest.mark.slow)], indirect=True)
@run_on_ranks(2)
def test_each_sample_is_written_once(world_size, root, environment, tmp_path):
    os.environ.update(environment)
    rank = dist.get_rank()
    if rank == 0:
        for index in range(4):
            write_json_lines(tmp_path / f"rows/{index}.jsonl", *create_rows(index * 10, index * 10 + 10))
        fl.write(tmp_path / "source", create_rows(0, 40))
    dist.barrier()
    source, own_rows = fl.open(tmp_path / "source"), create_rows(rank * 20, rank * 20 + 20)
    sources = {
        "same_list": create_rows(0, 40),
        "same_dataset": Squares(),
        "same_store": source,
        "same_mapped_store": source.map(dict),
        "same_files": tmp_path / "rows",
        "own_list": own_rows,
        "own_generator": iter(own_rows),
        "own_table": pa.Table.from_pylist(own_rows),
        "own_subset": torch.utils.data.Subset(Squares(), range(rank * 20, rank * 20 + 20)),
        "own_store": source.subset(slice(rank * 20, rank * 20 + 20)),
        "own_files": [tmp_path / f"rows/{rank * 2 + index}.jsonl" for index in range(2)],
    }
    with warnings.catch_warnings(action="error", category=UserWarning):
        for name, samples in sources.items():
            store = fl.write(f"{root}/{name}", samples, shard=True)
            assert (get_ids(store), count_files(store)) == (list(range(40)), 2), name
    own_dataset = Squares(rank * 40, lambda: 0.0)
    assert get_ids(fl.write(f"{root}/own_dataset", own_dataset, shard=True)) == list(range(80))
    with pytest.warns(UserWarning, match=r"ranks \[1\] wrote the same rows"):
        assert get_ids(fl.write(f"{root}/same_generator", iter(create_rows(0, 3)), shard=True)) == [0, 1, 2]
    assert get_ids(fl.write(f"{root}/copies", create_rows(0, 2), shard="concatenate")) == [0, 1, 0, 1]
    assert len(fl.write(f"{root}/constant", [{"id": 0}] * 4, shard=True)) == 4
    assert get_ids(fl.write(f"{root}/one_row", create_rows(0, 1), shard=True)) == [0]

    for samples, message in (
        (Squares(0, lambda: rank), "agree in some fields"),
        (Squares(0, time.perf_counter), "change on each read"),
        ([tmp_path / f"rows/{rank + index}.jsonl" for index in range(2)], "agree in some files"),
    ):
        with pytest.raises(ValueError, match=message):
            fl.write(f"{root}/ambiguous", samples, shard=True)
    assert get_ids(fl.write(f"{root}/ambiguous", Squares(0, lambda: rank), shard="divide")) == list(range(40))


class LazyFileDataset(torch.utils.data.Dataset):
    """Opens its file in each process that reads it."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if self.file is None:
            self.file, self.process_id = open(self.path, "rb", buffering=0), os.getpid()  # noqa: SIM115
        self.file.seek(index)
        return {"id": self.file.read(1)[0], "owns_file": self.process_id == os.getpid()}


@run_on_ranks(2)
def test_ranks_with_different_random_states_store_no_sample_twice(world_size, tmp_path):
    rank, expected_ids = dist.get_rank(), list(range(40))
    order = np.random.default_rng(rank).permutation(40)
    source = fl.write(tmp_path / "source", create_rows(0, 40), shard=True)
    shuffled_rows = [{"id": int(index), "text": "x" * index} for index in order]
    for index, samples in enumerate([shuffled_rows, iter(shuffled_rows), source.subset(order)]):
        with pytest.warns(UserWarning, match=r"ranks \[1\] wrote the same rows"):
            assert sorted(get_ids(fl.write(tmp_path / f"shuffled{index}", samples, shard=True))) == expected_ids

    for index in range(2):
        write_json_lines(tmp_path / f"rank{rank}/{index}.jsonl", {"id": index})
    paths = [tmp_path / f"rank{rank}/{(index + rank) % 2}.jsonl" for index in range(2)]
    for samples, shard, message in (
        (shuffled_rows[:32], True, "rows of which about .* are the same"),
        (({"id": index, "x": torch.rand(2)} for index in range(40)), True, "same unique values of 'id'"),
        (({"id": index % 2} for index in order), True, "different orders"),
        (source.subset(range(rank * 19, rank * 19 + 20)), True, "share some indices"),
        (torch.utils.data.Subset(Squares(), order[:16]), True, "share some indices"),
        (paths, "divide", "order of their files"),
    ):
        with pytest.raises(ValueError, match=message):
            fl.write(tmp_path / "ambiguous", samples, shard=shard)

    own_parts = {
        "rank_field": ({"step": index, "rank": float(rank)} for index in range(40)),
        "name_field": ({"step": index, "name": f"{rank}/{index}"} for index in range(40)),
        "repeated_values": ({"label": int(index) % 7} for index in [*order[:-1], rank]),
    }
    for name, samples in own_parts.items():
        assert len(fl.write(tmp_path / name, samples, shard=True)) == 80, name
    splits = fl.write(tmp_path / "splits", source, split=["train", "test"][rank], shard=True).splits
    assert list(map(len, splits.values())) == [40, 40]


@run_on_ranks(2)
def test_parts_of_a_divided_dataset_are_independent(world_size, tmp_path):
    torch.manual_seed(0)
    assert len(fl.write(tmp_path / "noise", Squares(), shard=True)[:]["noise"].unique()) == 40

    (path := tmp_path / f"rank{dist.get_rank()}").write_bytes(bytes(range(40)))
    columns = fl.write(tmp_path / "lazy", LazyFileDataset(path), shard=True, num_workers=1)[:]
    assert columns["id"].tolist() == list(range(40)) and columns["owns_file"].all()


@run_on_ranks(2)
def test_schemas_are_unified_as_in_one_process(world_size, root, environment, tmp_path):
    os.environ.update(environment)
    rank = dist.get_rank()
    parts = [{"x": 1, "y": None, "tokens": [1, 2]}], [{"x": 0.5, "y": "a", "tokens": [3]}]
    expected = fl.write(tmp_path / f"expected{rank}", parts[0] + parts[1])
    actual = fl.write(f"{root}/rows", parts[rank], shard=True, compression="zstd")
    assert actual.schema == expected.schema and fl.to_list(list(actual)) == fl.to_list(list(expected))
    assert len(fl.write(f"{root}/rows", parts[0] * rank, shard=True, mode="append")) == 3

    for mode, class_names in ("create", ["dog", "cat"]), ("append", ["emu", "ant"]):
        (directory := tmp_path / f"{mode}{rank}" / class_names[rank]).mkdir(parents=True)
        (directory / f"{rank}.png").write_bytes(encode_image("red"))
        store = fl.write(f"{root}/images", directory.parent, shard=True, mode=mode)
    assert list(store.schema["label"].class_names) == ["dog", "cat", "emu", "ant"]
    assert [int(sample["label"]) for sample in store] == [0, 1, 2, 3]

    with pytest.warns(UserWarning, match="skipped 1 invalid row"):
        samples = [{"id": rank}, {"id": "text" if rank else 5}]
        assert get_ids(fl.write(f"{root}/skipped", samples, shard=True, on_error="skip")) == [0, 5, 1]


@run_on_ranks(2)
def test_error_on_any_rank_reaches_all_and_publishes_nothing(world_size, root, environment):
    os.environ.update(environment)
    rank, path = dist.get_rank(), f"{root}/store"
    fl.write(path, create_rows(rank, rank + 1), shard=True)

    def iter_rows(failing_rank):
        yield {"id": 10 + rank}
        if rank == failing_rank:
            raise KeyError("broken source")

    for failing_rank in 0, 1:
        with pytest.raises(KeyError if rank == failing_rank else RuntimeError, match="broken source"):
            fl.write(path, iter_rows(failing_rank), shard=True, mode="append")
    for arguments, error_type, message in (
        ({"samples": [{"id": rank}]}, FileExistsError, "already has the split"),
        ({"samples": [{"id": rank}], "mode": ["append", "overwrite"][rank]}, ValueError, "mode must be equal"),
        ({"samples": [{"id": [1, "a"][rank]}], "mode": "overwrite"}, ValueError, "rank 1: sample.*id.*found str"),
        ({"samples": [], "mode": "overwrite"}, ValueError, "no samples"),
    ):
        with pytest.raises(error_type, match=message):
            fl.write(path, shard=True, **arguments)
    assert read_ids(path) == [0, 1]


def write_until_signal(rank, port, path, environment, signalled_rank, signal_number):
    os.environ.update(environment, RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    blocks.BLOCK_BYTES = transaction.FILE_BYTES = 256
    rank_channel.HEARTBEAT_SECONDS, rank_channel._EXIT_TIMEOUT_SECONDS = 0.02, 0.2

    def iter_rows():
        yield from create_rows(rank * 100, rank * 100 + 100)
        if rank == signalled_rank:
            os.kill(os.getpid(), signal_number)

    with pytest.raises(RuntimeError, match=f"rank {signalled_rank} (exited|has not responded)|store is unreachable"):
        fl.write(path, iter_rows(), shard=True, mode="append")


@pytest.mark.parametrize("root", [pytest.param("directory", marks=pytest.mark.slow), "bucket"], indirect=True)
@pytest.mark.parametrize(
    ("signalled_rank", "signal_number"),
    [
        (1, signal.SIGKILL),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(0, signal.SIGKILL), (1, signal.SIGSTOP)]),
    ],
)
def test_rank_that_dies_publishes_nothing(root, environment, signalled_rank, signal_number):
    path = f"{root}/store"
    fl.write(path, create_rows(0, 1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    arguments = port, path, environment, signalled_rank, signal_number
    ranks = [get_forkserver_context().Process(target=write_until_signal, args=(rank, *arguments)) for rank in range(2)]
    for process in ranks:
        process.start()
    ranks[1 - signalled_rank].join(60)
    exit_code = ranks[1 - signalled_rank].exitcode
    for process in ranks:
        process.kill()
        process.join()
    assert exit_code == 0 and read_ids(path) == [0]
    if root.startswith("s3:"):
        compact_remote_store(parse_location(path))
        assert len(list_keys(path)) == 2
    else:
        fl.open(path).compact().verify()
        assert sum(name[0] != "." for name in os.listdir(path)) == 2


@pytest.mark.slow
def test_build_command_under_torchrun(bucket_url, tmp_path):
    for index in range(5):
        np.savez(tmp_path / f"{index}.npz", id=np.arange(index * 4, index * 4 + 4))
    run_torchrun(2, "-m", "feedline.cli", "build", tmp_path, bucket_url, "--shard")
    assert read_ids(bucket_url) == list(range(20)) and count_files(fl.open(bucket_url)) == 2
