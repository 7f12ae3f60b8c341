"""Accelerate, with `prepare_loader` and without, and transformers' own Trainer on top of it."""

import signal

import pytest

from tests.support.framework_jobs import check_killed_job_resumes, run_job, select_cases

KINDS = "unsharded", "blocks", "stream", "stateful", "split"


@pytest.mark.parametrize(("world_size", "kind"), select_cases(KINDS, (2, "split")))
def test_killed_job_resumes_exactly(world_size, kind, tmp_path):
    check_killed_job_resumes(world_size, "accelerate_jobs.train_with_checkpoints", kind, tmp_path, 7, False)


@pytest.mark.parametrize(("world_size", "kind"), select_cases(KINDS, (1, "unsharded")))
def test_killed_job_that_skips_batches_resumes_exactly(world_size, kind, tmp_path):
    check_killed_job_resumes(world_size, "accelerate_jobs.train_with_checkpoints", kind, tmp_path, 7, True)


ONE_RANK_CHECKS = "check_skipping", "check_settings", "check_dtype_and_transform_apply"
CHECKS = "check_last_step_syncs", "check_metrics_count_each_sample_once", "check_plain_prepare_shards_once"
CHECKS += "check_plain_prepare_honours_seed", "check_plain_prepare_advances_mix", *ONE_RANK_CHECKS
CHECKS += ("check_remote_source_keeps_dataset_order",)
DEFAULT_CHECKS = [(1, name) for name in CHECKS] + [(2, name) for name in CHECKS if name not in ONE_RANK_CHECKS]


@pytest.mark.parametrize(("world_size", "name"), select_cases(CHECKS, *DEFAULT_CHECKS))
def test_loader_under_accelerate(world_size, name):
    run_job(world_size, f"accelerate_jobs.{name}")


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_forked_workers_read_each_epoch_of_a_mix(world_size):
    run_job(world_size, "accelerate_jobs.check_plain_prepare_advances_mix", 1)


@pytest.mark.slow
def test_spawned_workers_read_each_epoch_of_a_mix():
    run_job(2, "accelerate_jobs.check_spawned_workers_advance_mix")


def test_state_of_two_ranks_resumes_on_one(tmp_path):
    function_path = "accelerate_jobs.train_with_checkpoints"
    expected = run_job(2, function_path, "sharded", tmp_path / "uninterrupted")
    run_job(2, function_path, "sharded", tmp_path / "killed", 7, exit_code=-signal.SIGKILL)
    ((step_ids, _),) = run_job(1, function_path, "sharded", tmp_path / "killed", None, True)
    assert step_ids == [first + second for first, second in zip(expected[0][0], expected[1][0])][7:]


TRAINER_MODES = "dataset", "raw sharded", "raw mix", "prepared sharded", "prepared mix", "prepared unsharded_mix"
DEFAULT_TRAINER_CASES = (1, "dataset"), (2, "dataset"), (1, "raw sharded"), (2, "raw sharded")


@pytest.mark.parametrize(("world_size", "mode"), select_cases(TRAINER_MODES, *DEFAULT_TRAINER_CASES))
def test_plain_trainer_reads_every_row_and_resumes_exactly(world_size, mode, tmp_path):
    results = check_killed_job_resumes(world_size, "plain_trainer_jobs.train_with_checkpoints", mode, tmp_path, 6)
    ids = sorted(sample_id for step_ids, _ in results for batch in step_ids for sample_id in batch)
    assert ids == (sorted(4 * list(range(16))) if mode.endswith(" sharded") else list(range(128)))
