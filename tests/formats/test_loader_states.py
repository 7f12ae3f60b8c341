"""A loader state of any format version resumes as it did in the release that wrote it."""

import json
from pathlib import Path

import pytest
import torch

from tests.formats import checkpoints, version_3
from tests.formats.cases import CASES
from tests.formats.torchrun_job import run_job

FIXTURE_DIRECTORIES = sorted(Path(__file__).parent.glob("version-*"))
CHECKPOINTS = {directory: checkpoints.load_checkpoints(directory) for directory in FIXTURE_DIRECTORIES}

pytestmark = pytest.mark.xdist_group("formats")  # one worker, so that the torchrun job runs once
parametrize_directories = pytest.mark.parametrize("directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)


def parametrize_cases(procedure, samples_cases=False):
    """Parametrize a test over the stored cases that have a checkpoint to which `procedure` applies.

    With `samples_cases`, all but a third of them are left to the slow tests.
    """
    parameters = [
        pytest.param(
            directory,
            case_name,
            id=f"{directory.name}-{case_name}",
            marks=[pytest.mark.slow] * bool(samples_cases and index % 3),
        )
        for directory, cases in CHECKPOINTS.items()
        for index, (case_name, case_checkpoints) in enumerate(cases.items())
        if checkpoints.select_checkpoints(procedure, CASES[case_name], case_checkpoints)
    ]
    return pytest.mark.parametrize(("directory", "case_name"), parameters)


@pytest.fixture(scope="module")
def process_group_results():
    return run_job("restore", FIXTURE_DIRECTORIES)


@pytest.fixture
def run_on_all_ranks(request, directory, case_name):
    """Return a function that runs a procedure, and returns `{checkpoint_name: [result of each rank]}`."""
    case = CASES[case_name]

    def run_procedure(procedure):
        if case.needs_process_group:
            job_results = request.getfixturevalue("process_group_results")[directory]
            rank_results = [result[case_name][procedure.__name__] for result in job_results]
        else:
            rank_results = [
                checkpoints.run_procedure(procedure, case, context, CHECKPOINTS[directory][case_name])
                for context in checkpoints.create_contexts(directory, case.world_sizes[-1])
            ]
        return {name: [result[name] for result in rank_results] for name in rank_results[0]}

    return run_procedure


def test_every_case_has_stored_states():
    assert {case_name for cases in CHECKPOINTS.values() for case_name in cases} == set(CASES)


@parametrize_directories
def test_states_have_the_version_of_their_directory(directory):
    stored = [checkpoint for case in CHECKPOINTS[directory].values() for checkpoint in case.values()]
    assert {f"version-{state['version']}" for checkpoint in stored for state in checkpoint["states"]} == {
        directory.name
    }


@parametrize_cases(checkpoints.read_restored_epoch)
def test_state_delivers_rest_of_epoch(directory, case_name, run_on_all_ranks):
    actual = run_on_all_ranks(checkpoints.read_restored_epoch)
    for name, checkpoint in CHECKPOINTS[directory][case_name].items():
        for rank, expected in enumerate(checkpoint["expected"]):
            assert actual[name][rank] == expected, f"checkpoint {name}, rank {rank}"


@parametrize_cases(checkpoints.read_after_saving_again, samples_cases=True)
def test_state_saved_again_after_one_step_delivers_same_remainder(directory, case_name, run_on_all_ranks):
    for name, actual in run_on_all_ranks(checkpoints.read_after_saving_again).items():
        for rank, expected in enumerate(CHECKPOINTS[directory][case_name][name]["expected"]):
            assert actual[rank] == expected[1:], f"checkpoint {name}, rank {rank}"


@parametrize_cases(checkpoints.read_following_epoch_ids, samples_cases=True)
def test_following_epoch_delivers_every_sample_once(directory, case_name, run_on_all_ranks):
    for name, rank_ids in run_on_all_ranks(checkpoints.read_following_epoch_ids).items():
        sample_ids = sorted(sample_id for ids in rank_ids for sample_id in ids)
        assert sample_ids == list(range(CASES[case_name].sample_count)), f"checkpoint {name}"


@parametrize_directories
def test_dcp_checkpoint_delivers_rest_of_epoch(directory):
    expected = torch.load(directory / "dcp-batches.pt", weights_only=True)
    assert checkpoints.read_epoch_restored_from_dcp(directory) == expected


@pytest.mark.parametrize("case_name", version_3.CASES)
def test_version_3_state_delivers_following_batches(case_name):
    stored = json.loads(version_3.FIXTURE_PATH.read_text())[case_name]
    loader = version_3.CASES[case_name][-1]()
    loader.load_state_dict(stored["state"])
    assert version_3.read_continuation(loader) == stored["expected"]


def test_mix_counts_of_version_2_state_assume_complete_epochs():
    loader, resumed = (version_3.create_mix_loader([3, 1], batch_size=8) for _ in range(2))
    list(loader), next(iter(loader))
    resumed.load_state_dict(
        loader.state_dict() | {"version": 2, "source": (loader.state_dict()["source"][0] | {"mix": None},)}
    )
    assert resumed.stats()["sources"] == loader.stats()["sources"]
