"""Run feedline's loader under Accelerate. Importing this module does not import Accelerate."""

import inspect
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.data

from feedline.integrations.accelerate_skipping import DatasetProxy, StepSampler, return_batch
from feedline.integrations.foreign_loaders import register_view_hooks
from feedline.loader.data_loader import DataLoader
from feedline.loader.ranks import get_default_rank_and_world_size, get_rank_and_world_size, has_process_group
from feedline.tree.errors import get_type_name

__all__ = ["PreparedLoader", "prepare_loader"]


def prepare_loader(accelerator: Any, loader: "DataLoader[Any] | PreparedLoader") -> "PreparedLoader":
    """Use in place of `accelerator.prepare(loader)`, which would replace feedline's loader with torch's.

    `loader` itself is sharded over the data-parallel ranks and given the accelerator's device, unless it has its own
    `shard` or `device`. With `even_batches`, Accelerate's default, `remainder="balance"` becomes `"repeat"` for a
    map-style dataset, and `gather_for_metrics` drops the repeats. `save_state` and `load_state` include the position.
    """
    loader = loader.loader if isinstance(loader, PreparedLoader) else loader
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a feedline.DataLoader, found {get_type_name(loader)}; use accelerator.prepare")
    if not loader._reports_to_accelerate:
        loader._replace_order_options(**_get_order_options(accelerator, loader))
        loader._reports_to_accelerate = True
    if loader.device is None and accelerator.device_placement and accelerator.device.type != "cpu":
        loader.device = accelerator.device
    if accelerator not in _state_files:
        _state_files[accelerator] = _StateFiles(accelerator)
    _state_files[accelerator].add_loader(loader)
    return PreparedLoader(loader)


def _get_order_options(accelerator: Any, loader: DataLoader[Any]) -> dict[str, Any]:
    loader._update_config()
    config, settings = loader._engine.config, accelerator.dataloader_config
    if settings.dispatch_batches:
        raise ValueError("dispatch_batches=True is not supported, because each rank loads its own batches; unset it")
    if config.has_distributed_sampler:
        return {}
    options: dict[str, Any] = {"shard": config.shard if config.is_sharded else _get_shard(accelerator)}
    options["keeps_dataset_order"] = True  # users of `gather_for_metrics` rely on it
    world_size = get_rank_and_world_size(options["shard"])[1]
    if settings.even_batches and config.remainder == "balance" and not config.is_stream:
        options["remainder"] = "repeat"
    if settings.split_batches and world_size > 1:
        if config.batch_size is None or config.batch_size % world_size:
            raise ValueError(
                f"split_batches=True requires a batch_size that is a multiple of the {world_size} ranks, "
                f"found batch_size={config.batch_size}"
            )
        options["batch_size"] = config.batch_size // world_size
    if settings.use_seedable_sampler and config.seed is None and config.shuffle:
        seeds = [torch.initial_seed() if settings.data_seed is None else settings.data_seed]
        if has_process_group():
            dist.broadcast_object_list(seeds)
        options["seed"] = seeds[0]
    return options


def _get_shard(accelerator: Any) -> Any:
    """Consecutive ranks that split one model or one sequence receive the same batches, as under `prepare`."""
    group_size = getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1)
    mesh = getattr(accelerator.state, "ds_device_mesh", None)
    group_size = mesh["tp"].size() if mesh is not None and "tp" in mesh.mesh_dim_names else group_size
    shard = accelerator.process_index // group_size, accelerator.num_processes // group_size
    return True if shard == get_default_rank_and_world_size() else shard


class PreparedLoader(torch.utils.data.DataLoader[Any]):
    """Iterates `loader`, and has its methods. Torch's attributes are those that `skip_first_batches` needs."""

    _is_accelerate_prepared = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        sampler: Any = StepSampler(loader)
        # With no generator of its own, a torch loader would advance the global one.
        super().__init__(
            DatasetProxy(loader.dataset), batch_sampler=sampler, collate_fn=return_batch, generator=torch.Generator()
        )
        vars(self).update(batch_size=loader.batch_size, drop_last=loader.drop_last, sampler=loader.sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_DataLoader__initialized" in vars(self) and name in inspect.signature(DataLoader.__init__).parameters:
            setattr(self.loader, name, value)
        else:
            super().__setattr__(name, value)

    def __iter__(self) -> Any:
        return iter(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def total_batch_size(self) -> int | None:
        return self.batch_size and self.batch_size * self.loader._engine.config.get_layout()[0]

    @property
    def total_dataset_length(self) -> int:
        return len(self.loader.dataset)  # type: ignore[arg-type]


class _StateFiles:
    """One file a loader and rank. That needs no collective, so `save_state` may also be called on one rank alone."""

    def __init__(self, accelerator: Any) -> None:
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []
        self._rank, self._world_size = accelerator.process_index, accelerator.num_processes
        accelerator.register_save_state_pre_hook(self._save_states)
        accelerator.register_load_state_pre_hook(self._load_states)

    def add_loader(self, loader: DataLoader[Any]) -> None:
        if all(reference() is not loader for reference in self._loaders):
            self._loaders.append(weakref.ref(loader))

    def _list_loaders(self) -> list[tuple[int, DataLoader[Any]]]:
        return [(index, loader) for index, reference in enumerate(self._loaders) if (loader := reference()) is not None]

    def _save_states(self, models: Any, weights: Any, output_directory: str) -> None:
        for index, loader in self._list_loaders():
            saved = {"world_size": self._world_size, "state": loader.state_dict()}
            torch.save(saved, _get_state_path(output_directory, index, self._rank))

    def _load_states(self, models: Any, input_directory: str) -> None:
        for index, loader in self._list_loaders():
            paths = [_get_state_path(input_directory, index, rank) for rank in (self._rank, 0)]
            files = [torch.load(path, weights_only=True) for path in paths if path.exists()]
            if not files:
                warnings.warn(f"{paths[0]} does not exist, so this loader's position is not restored", stacklevel=3)
                continue
            # Rank 0's file tells whether this rank's is left over from an earlier job of another size.
            is_own_current = files[0]["world_size"] == files[-1]["world_size"] == self._world_size
            loader.load_state_dict(files[0 if is_own_current else -1]["state"])


def _get_state_path(directory: str, loader_index: int, rank: int) -> Path:
    return Path(directory, f"feedline_loader_{loader_index}_rank_{rank}.pt")


_state_files = weakref.WeakKeyDictionary[Any, _StateFiles]()


def register_accelerate_hook() -> None:
    register_view_hooks()
