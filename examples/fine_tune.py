"""Fine-tune a causal language model on packed JSON Lines with Hugging Face's Trainer, with exact resume.

    torchrun --standalone --nproc-per-node 2 examples/fine_tune.py documents.jsonl runs/fine_tune

Each line of the input is an object with a "text". The tokens are stored once, in the output directory. If the job is
killed, the same command resumes from the last checkpoint, with any number of ranks.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import feedline as fl
from feedline.integrations.transformers import Trainer


def tokenize_documents(input_path, tokenizer):
    dtype = np.uint16 if len(tokenizer) <= 2**16 else np.int32
    for batch in fl.DataLoader(fl.open(input_path).select("text"), batch_size=1000):
        for tokens in tokenizer(batch["text"])["input_ids"]:
            yield {"input_ids": np.array([*tokens, tokenizer.eos_token_id], dtype)}


def find_last_checkpoint(output_directory):
    """Trainer writes trainer_state.json last, so a checkpoint without it is from a job that was killed while saving."""
    checkpoints = [path.parent for path in output_directory.glob("checkpoint-*/trainer_state.json")]
    return str(max(checkpoints, key=lambda path: int(path.name.split("-")[1]))) if checkpoints else None


def fine_tune(options):
    args = TrainingArguments(
        options.output_directory,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_steps=options.save_steps,
        logging_steps=options.save_steps,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    store_directory = options.output_directory / "tokens"
    with args.main_process_first(local=False):
        if not (store_directory / "manifest.json").exists():
            fl.write(store_directory, tokenize_documents(options.input_path, tokenizer), ragged="input_ids")
    store = fl.open(store_directory)
    evaluation_count = max(len(store) // 20, 1)
    train_dataset, eval_dataset = (
        fl.pack(store.subset(rows), "input_ids", options.length, dtype=torch.int64, labels_from="input_ids")
        for rows in (slice(evaluation_count, None), slice(evaluation_count))
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = Trainer(model, args, train_dataset=train_dataset, eval_dataset=eval_dataset, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=find_last_checkpoint(options.output_directory))
    trainer.save_model(options.output_directory / "model")
    trainer.save_metrics("eval", trainer.evaluate())


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input_path", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a directory")
    parser.add_argument("--length", type=int, default=512, help="the tokens in a packed row")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--save-steps", type=int, default=100)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    fine_tune(parse_options())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
