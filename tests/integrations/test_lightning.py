"""Lightning's Trainer and Fabric, on one rank and two."""

import importlib.metadata

import pytest

from tests.support.framework_jobs import check_killed_job_resumes, run_job, select_cases

KINDS = "sharded", "unsharded", "budget", "blocks", "stream", "stateful", "split", "split_unsharded"


@pytest.mark.parametrize(("world_size", "kind"), select_cases(KINDS, (1, "stream"), (2, "split")))
def test_killed_trainer_resumes_exactly(world_size, kind, tmp_path):
    check_killed_job_resumes(world_size, "lightning_jobs.fit_with_checkpoints", kind, tmp_path, 6)


@pytest.mark.parametrize(("world_size", "kind"), select_cases(KINDS, (1, "sharded"), (2, "unsharded")))
def test_killed_fabric_job_resumes_exactly_in_epoch_2(world_size, kind, tmp_path):
    check_killed_job_resumes(world_size, "lightning_jobs.train_with_fabric", kind, tmp_path, 10)


@pytest.mark.parametrize(("world_size", "kind"), select_cases(KINDS))
def test_fabric_job_resumes_exactly_from_the_last_batch_of_an_epoch(world_size, kind, tmp_path):
    check_killed_job_resumes(world_size, "lightning_jobs.train_with_fabric", kind, tmp_path, 4)


@pytest.mark.parametrize(("world_size", "kind"), select_cases(KINDS, (1, "stateful")))
def test_trainer_resumes_after_any_batch_and_between_epochs(world_size, kind, tmp_path):
    hook_names = "on_train_batch_end", "on_train_epoch_end"
    run_job(world_size, "lightning_jobs.check_resume_from_hooks", kind, tmp_path, hook_names, world_size**2, {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unsharded", "budget", "stream", "stateful"])
@pytest.mark.parametrize(
    ("hook_name", "options"),
    [
        ("on_train_batch_start", {}),
        ("on_train_epoch_start", {}),
        ("on_train_epoch_end", {"max_epochs": None, "max_steps": 15}),
        ("on_train_batch_end", {"max_epochs": None, "max_steps": 15}),
        ("on_validation_end", {"limit_val_batches": 1}),
        ("on_train_epoch_end", {"limit_val_batches": 1}),
        ("on_train_batch_end", {"limit_val_batches": 1}),
        ("on_validation_end", {"limit_val_batches": 1, "val_check_interval": 2}),
        ("on_train_epoch_end", {"accumulate_grad_batches": 3}),
        ("on_train_batch_end", {"estimates_steps": True}),
        ("on_train_batch_end", {"package": "pytorch_lightning"}),
        ("on_train_epoch_end", {"reload_dataloaders_every_n_epochs": 1, "loader": {"seed": 0}}),
        ("on_train_batch_end", {"loader": {"num_workers": 1, "persistent_workers": True}}),
    ],
    ids=str,
)
def test_trainer_resumes_under_other_options(kind, hook_name, options, tmp_path):
    run_job(1, "lightning_jobs.check_resume_from_hooks", kind, tmp_path, [hook_name], 1, options)


@pytest.mark.parametrize(("world_size", "kind"), select_cases(["fork", "spawn", None], (1, None), (2, None)))
def test_mix_in_torch_loader_under_fabric_requires_set_epoch(world_size, kind):
    run_job(world_size, "lightning_jobs.check_mix_in_torch_loader_under_fabric", kind)


def test_trainer_shards_once():
    run_job(2, "lightning_jobs.check_sharded_once")


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize(
    "name", ["check_budgeted_epochs_are_whole", "check_mix_in_torch_loader", "check_fabric_follows_the_loader"]
)
def test_epochs_are_whole_and_advance(world_size, name):
    run_job(world_size, f"lightning_jobs.{name}")


@pytest.mark.parametrize("package", ["lightning.pytorch", pytest.param("pytorch_lightning", marks=pytest.mark.slow)])
def test_entry_point_adds_the_callback(package):
    if not importlib.metadata.entry_points(group=f"{package}.callbacks_factory", name="feedline"):
        pytest.skip("feedline was installed without its entry points")
    assert "LoaderCheckpoint" in run_job(1, "lightning_jobs.list_default_callbacks", package)[0]


def test_callback_leaves_other_jobs_checkpoints_unchanged(tmp_path):
    run_job(1, "lightning_jobs.check_other_jobs_are_unaffected", tmp_path)
