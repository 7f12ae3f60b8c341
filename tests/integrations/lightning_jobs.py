"""What each rank runs for test_lightning.py."""

import contextlib
import importlib
import pickle

import lightning
import pytest
import torch

import feedline as fl
from feedline.integrations.lightning import LoaderCheckpoint, LoaderState
from tests.integrations.training_data import (
    Regressor,
    create_loader,
    create_mix,
    create_store,
    gather_ids,
    get_rank_and_world_size,
    list_ids,
)
from tests.support.framework_jobs import kill_job

EPOCH_COUNT = 3


def create_module(create_train_loader, package=lightning.pytorch, kill_step=None, estimates_steps=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.epochs, self.batch_indices = Regressor(), [], []

        def train_dataloader(self):
            return create_train_loader()

        def training_step(self, batch, batch_index):
            if len(self.epochs) == kill_step:
                kill_job()
            self.epochs.append(self.current_epoch)
            self.batch_indices.append(batch_index)
            return self.model(**batch)["loss"]

        def validation_step(self, batch, batch_index):
            return None

        def predict_step(self, batch, batch_index):
            return batch["id"].tolist()

        def configure_optimizers(self):
            if estimates_steps:
                assert self.trainer.estimated_stepping_batches
            return self.model.create_optimizer()

    return Module()


def create_trainer(*callbacks, package=lightning.pytorch, **options):
    world_size = get_rank_and_world_size()[1]
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": EPOCH_COUNT}
    defaults |= {"enable_checkpointing": False, "num_sanity_val_steps": 0, "limit_val_batches": 0}
    options = defaults | {"devices": world_size, "strategy": "ddp" if world_size > 1 else "auto"} | options
    return package.Trainer(accelerator="cpu", callbacks=[*callbacks, LoaderCheckpoint()], **options)


def fit_with_checkpoints(kind, directory, kill_step=None, resumes=False):
    module = create_module(lambda: create_loader(kind), kill_step=kill_step)
    callback = lightning.pytorch.callbacks.ModelCheckpoint(directory, "latest", every_n_train_steps=1)
    trainer = create_trainer(callback, enable_checkpointing=True)
    trainer.fit(module, ckpt_path=directory / "latest.ckpt" if resumes else None, weights_only=True)
    return module.model.get_result()


def check_resume_from_hooks(kind, directory, hook_names, stride, options):
    """Save a checkpoint in each call of `hook_names`, and resume from every `stride`th."""
    options, saved = dict(options), []
    package = importlib.import_module(options.pop("package", "lightning.pytorch"))
    module_options = {"package": package, "estimates_steps": options.pop("estimates_steps", False)}
    loader_options = options.pop("loader", {})
    validation = [fl.DataLoader(create_store(4), 2, pad=0)] if options.get("limit_val_batches") else None

    def save_checkpoint(self, trainer, module, *arguments):
        saved.append((directory / f"{len(saved)}.ckpt", len(module.epochs)))
        trainer.save_checkpoint(saved[-1][0])

    def fit_module(*callbacks, path=None):
        module = create_module(lambda: create_loader(kind, **loader_options), **module_options)
        trainer = create_trainer(*callbacks, package=package, **options)
        trainer.fit(module, val_dataloaders=validation, ckpt_path=path, weights_only=True)
        return list(zip(module.batch_indices, module.model.step_ids)), module.model.weight.item()

    steps, weight = fit_module(type("Saver", (package.Callback,), dict.fromkeys(hook_names, save_checkpoint))())
    assert len(saved) >= EPOCH_COUNT
    for path, step_count in saved[::stride]:
        actual_steps, actual_weight = fit_module(path=path)
        assert actual_steps == steps[step_count:], (path.name, step_count, actual_steps, steps[step_count:])
        assert actual_weight == weight, (path.name, step_count)


def check_sharded_once():
    for kind in ("sharded", "unsharded", "stream", "split"):
        module = create_module(lambda kind=kind: create_loader(kind))
        create_trainer(max_epochs=2).fit(module)
        first, second = module.model.step_ids[:4], module.model.step_ids[4:]
        assert gather_ids(first) == gather_ids(second) == list(range(16)) and first != second, kind
        if "sharded" in kind:
            assert gather_ids(create_trainer().predict(module, create_loader(kind, seed=0))) == list(range(16)), kind
    with pytest.raises(ValueError, match=r"BlockShuffle.*pass shard=True"):
        create_trainer(max_epochs=1).fit(create_module(lambda: create_loader("blocks", shard=False)))


def check_budgeted_epochs_are_whole():
    loader, module = create_loader("budget"), create_module(lambda: create_loader("budget"))
    epochs = [[batch["id"].tolist() for batch in loader] for _ in range(8)]
    assert max(map(len, epochs)) > len(epochs[0]), "no epoch is longer than the first"
    create_trainer(max_epochs=8).fit(module)
    assert module.model.step_ids == [batch for epoch in epochs for batch in epoch]
    assert module.epochs == [index for index, epoch in enumerate(epochs) for _ in epoch]


def check_mix_in_torch_loader():
    def fit_module(**options):
        options["collate_fn"] = lambda samples: fl.collate(samples, pad=0)
        module = create_module(lambda: torch.utils.data.DataLoader(create_mix(), 8, **options))
        create_trainer(max_epochs=4).fit(module)
        return gather_ids(module.model.step_ids)

    assert fit_module() == list(range(128))
    with pytest.raises(ValueError, match="persistent_workers=True"):
        fit_module(num_workers=1, persistent_workers=True)


def check_other_jobs_are_unaffected(directory):
    samples = [{"id": index, "tokens": torch.ones(2)} for index in range(8)]
    trainer = create_trainer(pickle.loads(pickle.dumps(LoaderCheckpoint())))
    trainer.fit(create_module(lambda: torch.utils.data.DataLoader(samples, 2)))
    trainer.save_checkpoint(directory / "plain.ckpt")
    assert b"feedline" not in (directory / "plain.ckpt").read_bytes()
    assert not torch.load(directory / "plain.ckpt")["callbacks"]


def list_default_callbacks(package_name):
    package = importlib.import_module(package_name)
    callbacks = package.Trainer(accelerator="cpu", logger=False).callbacks
    return [type(callback).__name__ for callback in callbacks if isinstance(callback, package.Callback)]


def create_fabric():
    world_size = get_rank_and_world_size()[1]
    fabric = lightning.Fabric(accelerator="cpu", devices=world_size, strategy="ddp" if world_size > 1 else "auto")
    fabric.launch()
    return fabric


def train_with_fabric(kind, directory, kill_step=None, resumes=False):
    fabric, model = create_fabric(), Regressor()
    wrapped_model, optimizer = fabric.setup(model, model.create_optimizer())
    loader = fabric.setup_dataloaders(create_loader(kind))
    loader_entry = loader if kind == "sharded" else LoaderState(loader)
    state = {"model": wrapped_model, "optimizer": optimizer, "loader": loader_entry, "epoch": 0}
    if resumes:
        fabric.load(directory / "latest.ckpt", state, weights_only=True)
    for epoch in range(state["epoch"], EPOCH_COUNT + 1):
        state["epoch"] = epoch
        if loader_entry is not loader:
            loader_entry.set_epoch(epoch)
        for batch in loader:
            if len(model.step_ids) == kill_step:
                kill_job()
            optimizer.zero_grad()
            fabric.backward(wrapped_model(**batch)["loss"])
            optimizer.step()
            fabric.save(directory / "latest.ckpt", state)
    return model.get_result()


def check_mix_in_torch_loader_under_fabric(start_method):
    fabric, mixed = create_fabric(), create_mix(64).select("id")
    options = {"num_workers": 1, "multiprocessing_context": start_method} if start_method else {}
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(mixed, 8, **options))
    first_epoch = list_ids(loader)
    with pytest.raises(RuntimeError, match=r"Fabric does not pass the epoch to MixedView.* set_epoch"):
        list(loader)
    mixed.set_epoch(1)
    assert gather_ids(first_epoch + list_ids(loader)) == list(range(64))


def check_fabric_follows_the_loader():
    fabric = create_fabric()

    def create_loaders(kind):
        wrapped = fabric.setup_dataloaders(create_loader(kind, seed=0))
        return wrapped, wrapped._dataloader

    for kind in ("sharded", "unsharded", "stream"):
        (wrapped, loader), states, epochs = create_loaders(kind), [], []
        for _ in range(4):
            epochs.append([(batch["id"].tolist(), states.append(loader.state_dict()))[0] for batch in wrapped])
        assert gather_ids(epochs[3]) == list(range(16))
        for state_index in (3, 5, 7, 1):  # the last two go back in a loader that Fabric has iterated
            wrapped, loader = create_loaders(kind) if state_index in (3, 5) else (wrapped, loader)
            loader.load_state_dict(states[state_index])
            epoch, step = divmod(state_index, 4)
            is_ambiguous = step == 3 and kind != "stream"
            with pytest.warns(match=f"last batch of epoch {epoch}") if is_ambiguous else contextlib.nullcontext():
                actual = [list_ids(wrapped) for _ in range(2)]
            assert actual == [epochs[epoch][step + 1 :], epochs[epoch + 1]], (kind, state_index)
        wrapped, loader = create_loaders(kind)
        loader.load_state_dict(states[3])
        loader.set_epoch(1)
        assert list_ids(wrapped) == epochs[1], kind
        wrapped, loader = create_loaders(kind)
        loader.set_epoch(2)
        assert [[batch["id"].tolist() for batch in wrapped] for _ in range(2)] == epochs[2:], kind

    loader = fabric.setup_dataloaders(create_loader("unsharded", dtype=torch.bfloat16))
    assert next(iter(loader))["tokens"].dtype == torch.bfloat16
    if fabric.world_size > 1:
        fabric.setup_dataloaders(original := create_loader("unsharded"))
        with pytest.raises(RuntimeError, match="Lightning has replaced this loader"):
            original.state_dict()
