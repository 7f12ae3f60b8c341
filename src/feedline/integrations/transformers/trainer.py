"""Override the hooks through which Hugging Face's `Trainer` loads data, counts steps and saves checkpoints."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from feedline.integrations.transformers.collation import resolve_collation
from feedline.integrations.transformers.evaluation import EvaluationPass
from feedline.integrations.transformers.loaders import create_loader, resolve_options, validate_loader_options
from feedline.integrations.transformers.packed import InputFormatter
from feedline.integrations.transformers.schedule import TrainingSchedule
from feedline.loader.data_loader import DataLoader
from feedline.views.base import View

if TYPE_CHECKING:
    from transformers import Trainer as _MixinBase
else:
    _MixinBase = object

_STATE_FILE_NAME = "feedline_loader_{}.pt"
_REQUIRED_HOOKS = "_get_dataloader", "_init_training_state", "_run_epoch", "get_resumed_dataloader"


class _FormattedBatches:
    """All that `_run_epoch` sees of the loader, so that it cannot skip batches or change the epoch."""

    def __init__(self, loader: DataLoader[Any], format_inputs: Callable[[Any], Any]) -> None:
        self._loader, self._format_inputs = loader, format_inputs

    def __iter__(self) -> Iterator[Any]:
        return map(self._format_inputs, self._loader)


class TrainerMixin(_MixinBase):  # type: ignore[misc]
    """Makes a subclass of `transformers.Trainer` use feedline's loader: `class MyTrainer(TrainerMixin, SFTTrainer)`.

    `loader_options` are arguments of `feedline.DataLoader`, such as `max_tokens`, `pad` or `transform`. They take
    precedence over `TrainingArguments`. Those that decide the order and the batches apply only to training.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must be the first base, as in class {cls.__name__}(TrainerMixin, Trainer)")

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if missing_hooks := [name for name in _REQUIRED_HOOKS if not hasattr(transformers.Trainer, name)]:
            raise RuntimeError(f"transformers {transformers.__version__} lacks Trainer's {missing_hooks}; upgrade it")
        self.loader_options = validate_loader_options(loader_options)
        self._schedule: TrainingSchedule | None = None
        self._resume_directory: str | None = None
        # The checkpoint from before the batches of the current step were fetched.
        self._step_start_checkpoint: dict[str, Any] | None = None
        # For each name of an evaluation dataset: that dataset, and its loader with persistent workers.
        self._persistent_loaders: dict[str, tuple[Any, DataLoader[Any]]] = {}
        super().__init__(*args, **kwargs)

    @property
    def train_loader(self) -> DataLoader[Any] | None:
        """The loader of the current or last call of `train`, whose `stats()` show whether steps wait for data."""
        return None if self._schedule is None else self._schedule.loader

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> DataLoader[Any]:
        if (sizes := (self.get_tp_size(), self.get_cp_size(), self.get_sp_size())) != (1, 1, 1):
            raise ValueError(
                f"feedline's Trainer requires data parallelism only, found (tp_size, cp_size, sp_size)={sizes}; "
                "use transformers.Trainer"
            )
        cached_dataset, loader = self._persistent_loaders.get(dataloader_key or "", (None, None))
        if loader is not None and cached_dataset is dataset:
            loader.set_epoch(0)  # every evaluation reads the same rows of a mix
            return loader
        options = resolve_options(self.args, dataset, batch_size, sampler_fn, is_training, self.loader_options)
        self._set_signature_columns_if_needed()
        columns = frozenset(self._signature_columns) if self.args.remove_unused_columns else None
        if columns is not None and "index_key" in options:
            columns |= {options["index_key"]}
        pad_token_id = getattr(getattr(self.model, "config", None), "pad_token_id", None)
        pad_token_id = pad_token_id if isinstance(pad_token_id, int) and pad_token_id >= 0 else 0
        loader = create_loader(*resolve_collation(dataset, self.data_collator, columns, pad_token_id, options))
        if not is_training and loader._engine.config.is_remote:
            loader._replace_order_options(keeps_dataset_order=True)
        if dataloader_key is not None and loader.persistent_workers:
            self._persistent_loaders[dataloader_key] = dataset, loader
        return loader

    def _create_input_formatter(self, loader: DataLoader[Any]) -> InputFormatter:
        dataset, collator = loader.dataset, loader._engine.config.collator
        runs_user_code = collator.collate_fn is not None or collator.transform is not None
        has_final_labels = isinstance(dataset, View) and dataset.has_known_fields and not runs_user_code
        return InputFormatter(self.model, self.accelerator.unwrap_model(self.model).forward, has_final_labels)

    def _check_sharded(self, loader: DataLoader[Any]) -> None:
        config = loader._engine.config
        if self.args.world_size > 1 and not config.is_sharded and config.user_sampler is None:
            raise ValueError(f"each of {self.args.world_size} ranks would read all samples; pass shard=True")

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._resume_directory, self._schedule = kwargs.get("resume_from_checkpoint"), None
        try:
            return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._step_start_checkpoint = None
            if self.train_loader is not None:
                self.train_loader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if not isinstance(dataloader, DataLoader):  # a subclass has its own loader
            return super().set_initial_training_values(args, dataloader)
        self._check_sharded(dataloader)
        if has_length(dataloader) and not len(dataloader):
            raise ValueError(
                f"train_dataset has {self.num_examples(dataloader)} samples, which give no complete step; "
                "reduce per_device_train_batch_size, or set dataloader_drop_last=False"
            )
        values = super().set_initial_training_values(args, dataloader)
        _, epoch_step_count, example_count, sample_count, total_batch_size, batch_count, _ = values
        self._schedule = TrainingSchedule(dataloader, args, self._load_loader_checkpoint(dataloader))
        epoch_count, max_steps = self._schedule.get_run_length()
        if dataloader.max_tokens is not None:  # for train_samples_per_second
            sample_count = example_count * max_steps // epoch_step_count
        return epoch_count, epoch_step_count, example_count, sample_count, total_batch_size, batch_count, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        start = super()._init_training_state(*args, **kwargs)
        if self._schedule is None or self.args.ignore_data_skip:
            return start
        return self._schedule.first_epoch, self._schedule.trained_batch_count

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._schedule is not None else super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **kwargs: Any) -> None:
        if self._schedule is not None:
            if self.state.global_step >= self.state.max_steps:  # the checkpoint is from the end of the run
                self.control.should_training_stop = True
                return
            loader = self._schedule.loader
            kwargs["train_dataloader"] = _FormattedBatches(loader, self._create_input_formatter(loader))
            if (batch_count := self._schedule.begin_epoch(kwargs["epoch"])) is not None:
                step_count = math.ceil(batch_count / self.args.gradient_accumulation_steps)
                kwargs |= {"steps_in_epoch": batch_count, "num_update_steps_per_epoch": step_count}
        super()._run_epoch(**kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self._schedule is not None and self.args.enable_jit_checkpoint:  # it can save in the middle of a step
            self._step_start_checkpoint = self._schedule.create_checkpoint(self.state.global_step)
        return super().get_batch_samples(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._schedule is not None:
            global_step, checkpoint = self.state.global_step, self._step_start_checkpoint
            if checkpoint is None or checkpoint["global_step"] != global_step:
                if self.control.should_epoch_stop:
                    self._schedule.end_epoch()
                checkpoint = self._schedule.create_checkpoint(global_step)
            directory = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{global_step}")
            directory.mkdir(parents=True, exist_ok=True)
            torch.save(checkpoint, directory / _STATE_FILE_NAME.format(self.args.process_index))
        super()._save_checkpoint(model, trial)

    def _load_loader_checkpoint(self, loader: DataLoader[Any]) -> dict[str, Any] | None:
        if self._resume_directory is None or self.args.ignore_data_skip:
            return None
        directory = Path(self._resume_directory)
        paths = [directory / _STATE_FILE_NAME.format(self.args.process_index)]
        if not loader._engine.config.is_stream:  # any rank's state is enough
            paths += sorted(directory.glob(_STATE_FILE_NAME.format("*")))
        for path in filter(Path.exists, paths):
            return dict(torch.load(path, weights_only=True))
        raise ValueError(
            f"resume_from_checkpoint has no loader state {paths[0]}, so the position in the data is unknown; "
            "set ignore_data_skip=True to restart the epoch"
        )

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._check_sharded(dataloader)
        evaluation = EvaluationPass(dataloader, self.accelerator, self.args, self._create_input_formatter(dataloader))
        averages_tokens, self.gather_function = self.args.average_tokens_across_devices, evaluation.gather_rows
        # Each batch's loss is then what one process would compute, whatever the other ranks hold.
        self.args.average_tokens_across_devices = False
        try:
            output = super().evaluation_loop(evaluation, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averages_tokens
            if not dataloader.persistent_workers:
                dataloader.close()
        return output if has_length(dataloader.dataset) else output._replace(num_samples=evaluation.sample_count)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer` on feedline's loader, with that loader's state in each checkpoint.

    It takes the same arguments, and `loader_options`, which `TrainerMixin` describes.
    """
