"""Tiny models and trainers, for one process or for the ranks of a pool."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from feedline.integrations.transformers import Trainer
from tests.support.framework_jobs import reset_accelerate_state
from tests.support.rank_pool import gather_objects

VOCABULARY_SIZE = 64
_COMMON_CONFIG = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1}
_COMMON_CONFIG |= {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 64}
_COMMON_CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def create_language_model(architecture, attention="sdpa", model_class="AutoModelForCausalLM", **options):
    """Its weights are large, so that attending to another document changes the loss."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_COMMON_CONFIG | options)
    model = getattr(transformers, model_class).from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


class RecordingModel(torch.nn.Module):
    """Its loss depends on the batch and on dropout, so equal weights imply equal batches and random states."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(8)), []

    def forward(self, input_ids, id=None, labels=None, attention_mask=None, position_ids=None, segment_ids=None):
        if self.training:
            self.batches.append((input_ids if id is None else id).tolist())
        features = input_ids.float().sum(1, keepdim=True) / 100 if id is None else id.float()[:, None] / 10
        outputs = torch.nn.functional.dropout(self.weight, 0.25, self.training) * features
        return {"loss": (outputs - 1).square().mean(), "logits": input_ids if id is None else id}


def gather_from_ranks(value):
    return gather_objects(value) if dist.is_initialized() else [value]


def get_world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def open_trainer_environment():
    """Yield a directory that all ranks share, with the environment of torchrun and a new Accelerate state."""
    variables = {}
    if dist.is_initialized():
        variables = dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank())) | {"MASTER_ADDR": "127.0.0.1"}
        variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(dist.get_world_size()))
    directory = tempfile.mkdtemp()
    try:
        with mock.patch.dict(os.environ, variables | {"OMP_NUM_THREADS": "1"}):
            yield Path(gather_from_ranks(directory)[0])
        gather_from_ranks(None)
    finally:
        shutil.rmtree(directory)
        reset_accelerate_state()


def create_arguments(output_directory, arguments_class=transformers.TrainingArguments, **options):
    defaults = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "learning_rate": 0.05}
    defaults |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    defaults |= {"ddp_backend": "gloo" if dist.is_initialized() else None, "ddp_find_unused_parameters": False}
    return arguments_class(str(output_directory), **defaults | options)


def create_trainer(output_directory, dataset=None, model=None, arguments=None, trainer_class=Trainer, **options):
    args = create_arguments(output_directory, **arguments or {})
    trainer = trainer_class(model or RecordingModel(), args, train_dataset=dataset, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    # Trainer begins each run with a full garbage collection, which takes longer than these runs.
    trainer.accelerator.free_memory = lambda: None
    return trainer


def create_tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {f"t{index}": index for index in range(VOCABULARY_SIZE)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="t1", eos_token="t2", **options)
