"""What each rank runs under transformers' own Trainer, without feedline's integration."""

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import feedline as fl
from tests.integrations.training_data import Regressor, create_loader, create_mix, get_rank_and_world_size
from tests.support.framework_jobs import kill_job


def train_with_checkpoints(mode, directory, kill_step=None, resumes=False):
    """`mode` is "dataset", for a mix as `train_dataset`, or a kind of loader with the prefix "raw" or "prepared"."""
    route, _, kind = mode.partition(" ")
    world_size = get_rank_and_world_size()[1]

    class CustomTrainer(Trainer):
        def get_train_dataloader(self):
            if route == "dataset":
                return super().get_train_dataloader()
            loader = fl.DataLoader(create_mix(), 8 // world_size, True, pad=0, seed=0, shard=kind == "mix")
            loader = loader if "mix" in kind else create_loader(kind, transform=None, seed=0)
            return self.accelerator.prepare(loader) if route == "prepared" else loader

    class Killer(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == kill_step:
                kill_job()

    arguments = TrainingArguments(
        directory,
        num_train_epochs=4,
        per_device_train_batch_size=8 // world_size,
        learning_rate=0.01,
        save_steps=kill_step or 1000,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        ddp_backend="gloo" if world_size > 1 else None,
    )
    model = Regressor()
    trainer = CustomTrainer(model, arguments, lambda samples: fl.collate(samples, pad=0), create_mix())
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Killer)
    trainer.train(resume_from_checkpoint=resumes)
    return model.get_result()
