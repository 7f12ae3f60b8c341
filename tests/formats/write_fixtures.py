"""Write fixtures with the imported feedline: `python -m tests.formats.write_fixtures tests/formats/version-N`.

Write each directory with the release that defines its format version. Never rewrite one with a later release.
If only the store format has changed, pass `--stores-only` and name the directory `stores-N`.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.storage import blocks, file_list
from tests.formats import checkpoints, values
from tests.formats.cases import CASES, DCP_CASE_NAME, MID_EPOCH_CHECKPOINT_NAMES, LoaderContext
from tests.formats.formatting import format_value
from tests.formats.torchrun_job import run_job


def write_paged_store(path):
    """Write four files of several blocks each. Two are compressed, and two are listed in a page."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 2000)
        patch.setattr(file_list, "MAX_INLINE_FILES", 2)
        for start in range(0, values.PAGED_ROW_COUNT, 3):
            samples = map(values.create_paged_sample, range(start, start + 3))
            fl.write(path, samples, mode="append", compression="zstd" if start % 2 else None)


def write_stores(output_directory):
    expected = {}
    for name, create_sample in values.STORE_SAMPLE_FACTORIES.items():
        path, expected[name] = output_directory / "stores" / name, {}
        for split, mode, indices in values.STORE_WRITES:
            store = fl.write(path, map(create_sample, indices), split=split, mode=mode)
            expected[name][split] = [format_value(store[index]) for index in range(len(store))]
    for split, table in values.create_tables().items():
        fl.write(output_directory / "tables", table, split=split, schema={"pet": ["dog", "cat"]})
    write_paged_store(output_directory / "paged")
    for hidden_path in list(output_directory.rglob(".*")):
        hidden_path.unlink()
    torch.save(expected, output_directory / "store-samples.pt")


def write_trees(output_directory):
    (output_directory / "trees").mkdir()
    for name, tree in values.create_trees().items():
        (output_directory / "trees" / f"{name}.bin").write_bytes(fl.encode(tree).numpy().tobytes())


def write_objects(output_directory):
    (output_directory / "objects").mkdir()
    for name, value in values.create_objects().items():
        torch.save(value, output_directory / "objects" / f"{name}.pt")


def record_checkpoints(case_name, output_directory):
    """Return the checkpoints of a case without a process group, in which every rank loads the state of rank 0."""
    case = CASES[case_name]
    saving_world_size, *intermediate_world_sizes, loading_world_size = case.world_sizes
    states = checkpoints.record_states(case, LoaderContext(output_directory, 0, saving_world_size))
    if intermediate_world_sizes:
        states = {name: states[name] for name in MID_EPOCH_CHECKPOINT_NAMES}
    contexts = checkpoints.create_contexts(output_directory, loading_world_size)
    recorded = {}
    for name, (epoch, state) in states.items():
        try:
            for world_size in intermediate_world_sizes:
                state = checkpoints.advance_state(case, LoaderContext(output_directory, 0, world_size), epoch, state)
            expected = [checkpoints.read_restored_epoch(case, context, epoch, state) for context in contexts]
        except ValueError as error:
            print(f"omitted {case_name}/{name}: {error}")
        else:
            rank_states = [intern_strings(state)] * loading_world_size
            recorded[name] = {"epoch": epoch, "states": rank_states, "expected": intern_strings(expected)}
    if not recorded:
        raise RuntimeError(f"no state of case {case_name!r} can be restored")
    return recorded


def record_process_group_checkpoints(output_directory):
    rank_results = run_job("record", [output_directory])[output_directory]
    recorded = {case_name: {} for case_name in rank_results[0]}
    for case_name, case_checkpoints in recorded.items():
        for name in rank_results[0][case_name]:
            epochs, states, expected = zip(*(result[case_name][name] for result in rank_results))
            case_checkpoints[name] = {"epoch": epochs[0], "states": list(states), "expected": list(expected)}
    return recorded


def intern_strings(value):
    """Return a copy of `value` in which equal strings are one object, which pickle stores once."""
    if type(value) is dict:
        return {intern_strings(key): intern_strings(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(intern_strings, value))
    return sys.intern(value) if type(value) is str else value


def write_loader_states(output_directory):
    local_case_names = [name for name, case in CASES.items() if not case.needs_process_group]
    recorded = {name: record_checkpoints(name, output_directory) for name in local_case_names}
    recorded |= intern_strings(record_process_group_checkpoints(output_directory))
    torch.save(recorded, output_directory / "loader-states.pt")


def write_dcp_checkpoint(output_directory):
    context = LoaderContext(output_directory)
    with checkpoints.create_loader(CASES[DCP_CASE_NAME], context, checkpoints.SAVING_GLOBAL_SEED) as loader:
        list(loader)
        iterator = iter(loader)
        next(iterator), next(iterator)
        # The checkpoint's metadata contains `checkpoint_id`, so that must be a relative path.
        with checkpoints.import_dcp() as dcp, contextlib.chdir(output_directory):
            dcp.save({"loader": loader}, checkpoint_id="dcp")
    torch.save(checkpoints.read_epoch_restored_from_dcp(output_directory), output_directory / "dcp-batches.pt")


def write_fixtures(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    write_stores(output_directory)  # first, because a loader case reads one of the stores
    write_trees(output_directory)
    write_objects(output_directory)
    write_loader_states(output_directory)
    write_dcp_checkpoint(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--stores-only", action="store_true")
    arguments = parser.parse_args()
    directory = arguments.output_directory.resolve()
    if directory.exists() and any(directory.iterdir()):
        parser.error(f"output_directory {directory} is not empty")
    print(f"writing {directory} with {Path(fl.__file__).parent}")
    (write_stores if arguments.stores_only else write_fixtures)(directory)
