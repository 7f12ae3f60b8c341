"""Train a tiny byte-level language model on a mix of two packed sources, with exact resume.

    torchrun --standalone --nproc-per-node 2 examples/language_model.py runs/lm

If the job is killed, the same command resumes from the last checkpoint, with any number of ranks.
The two sources are the code and the docstrings of modules in Python's standard library.
"""

import argparse
import ast
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import feedline as fl

SEQUENCE_LENGTH = 128
HIDDEN_SIZE = 48
HEAD_COUNT = 2
MODULE_NAMES = "argparse calendar difflib fractions heapq shutil statistics textwrap"


def read_documents(source):
    for module_name in MODULE_NAMES.split():
        code = Path(os.__file__).with_name(f"{module_name}.py").read_text("utf-8")
        if source == "code":
            yield from code.split("\n\n")
        else:
            function_nodes = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.FunctionDef))
            yield from filter(None, map(ast.get_docstring, function_nodes))


def open_packed_source(output_directory, source):
    if dist.get_rank() == 0 and not (output_directory / source / "manifest.json").exists():
        rows = (np.frombuffer(document.encode(), np.uint8) for document in read_documents(source))
        fl.write(output_directory / source, ({"tokens": row} for row in rows))
    dist.barrier()
    store = fl.open(output_directory / source)
    return fl.pack(store, "tokens", SEQUENCE_LENGTH, dtype=torch.int64, labels_from="tokens")


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_embedding = nn.Embedding(256, HIDDEN_SIZE)
        self.position_embedding = nn.Embedding(SEQUENCE_LENGTH, HIDDEN_SIZE)
        self.block = nn.TransformerEncoderLayer(
            HIDDEN_SIZE, HEAD_COUNT, 2 * HIDDEN_SIZE, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(HIDDEN_SIZE, 256)

    def forward(self, batch):
        segment_ids = batch["segment_ids"]
        # Causal and block-diagonal: a token attends only within its own document.
        attention_mask = (segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        hidden_states = self.token_embedding(batch["tokens"]) + self.position_embedding(batch["position_ids"])
        logits = self.head(self.block(hidden_states, ~attention_mask.repeat_interleave(HEAD_COUNT, 0)))
        # Each document's first label is -100 (ignore_index), so the loss excludes predictions across documents.
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def save_checkpoint(checkpoint, checkpoint_path):
    """Replace `checkpoint_path` atomically, so that a killed job never leaves a partial checkpoint."""
    temporary_path = checkpoint_path.with_suffix(".tmp")
    torch.save(checkpoint, temporary_path)
    temporary_path.replace(checkpoint_path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="directory for the stores and the checkpoint")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    sources = [open_packed_source(args.output_directory, source) for source in ("code", "docstrings")]
    mixture = fl.mix(sources, [3, 1], num_samples=600)
    loader = fl.DataLoader(mixture, batch_size=8, shuffle=True, shard=True)

    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint_path, step = args.output_directory / "checkpoint.pt", 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, weights_only=True)
        step = checkpoint["step"]
        for name, component in components.items():
            component.load_state_dict(checkpoint[name])
    ddp_model = nn.parallel.DistributedDataParallel(model)

    while step < args.steps:
        for batch in loader:
            loss = ddp_model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if dist.get_rank() == 0 and (step % 10 == 0 or step == args.steps):
                state_dicts = {name: component.state_dict() for name, component in components.items()}
                save_checkpoint(state_dicts | {"step": step}, checkpoint_path)
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if step == args.steps:
                break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
