"""The time that Hugging Face's `Trainer` takes to fetch an epoch's batches, with no model step in between."""

import functools
import time

import numpy as np
import torch

import feedline as fl
from benchmarks import workloads
from benchmarks.harness import Benchmark, Case, SelfTimedContender

VOCABULARY_SIZE = 50_000
PAD_TOKEN_ID = 0


def create_trainer(trainer_class, context, dataset, batch_size, num_workers=0, **options):
    """Return a trainer whose `train()` passes the first epoch's iterator to `trainer.consume_fn`, and then stops."""
    import transformers

    class FetchingTrainer(trainer_class):
        def get_batch_samples(self, epoch_iterator, num_batches, device):
            start_time = time.perf_counter()
            self.result = self.consume_fn(epoch_iterator)
            self.seconds = time.perf_counter() - start_time
            self.control.should_training_stop = True
            return [], None

    transformers.logging.set_verbosity_error()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, **sizes))
    args = transformers.TrainingArguments(
        context.directory / "output",
        per_device_train_batch_size=batch_size,
        dataloader_num_workers=num_workers,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = FetchingTrainer(model, args, train_dataset=dataset, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def create_tokenizer():
    import tokenizers
    import transformers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": PAD_TOKEN_ID}, unk_token="<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def compute_checksum(batches):
    return sum(int(batch["input_ids"].sum()) + int(batch["labels"].clamp(min=0).sum()) for batch in batches)


def time_trainer(trainer, consume_fn=workloads.consume_batches):
    trainer.consume_fn = consume_fn
    trainer.train()
    return trainer.seconds


def create_benchmark(context, dataset, batch_size, iterate_alone, columns, peer_format, **options):
    import transformers

    from feedline.integrations.transformers import Trainer

    trainers = {"feedline": create_trainer(Trainer, context, dataset, batch_size, **options)}
    if context.include_peers:
        import datasets

        datasets.disable_progress_bars()
        datasets.Dataset.from_dict(columns).save_to_disk(context.directory / "peer")
        peer = datasets.load_from_disk(context.directory / "peer")
        for num_workers in (0, 2):
            trainers[f"Trainer's loader ({num_workers} workers)"] = create_trainer(
                transformers.Trainer, context, peer.with_format(peer_format), batch_size, num_workers, **options
            )
    expected = compute_checksum(iterate_alone())
    for name, trainer in trainers.items():
        time_trainer(trainer, compute_checksum)
        assert trainer.result == expected, name
    contenders = {name: SelfTimedContender(functools.partial(time_trainer, each)) for name, each in trainers.items()}
    contenders["stand-alone"] = lambda: workloads.consume_batches(iterate_alone())
    return Benchmark(context.select_contenders(contenders), {"stand-alone": 0.8, "Trainer's loader": 2}, len(dataset))


def prepare_packed_rows(context, document_count=20_000, batch_size=8):
    documents = workloads.generate_sequences(document_count, dtype=np.uint16)
    store = fl.write(context.directory / "tokens", fl.open({"input_ids": documents}))
    packed = fl.pack(store, "input_ids", 2048, dtype=torch.int64, labels_from="input_ids")
    loader = fl.DataLoader(packed, batch_size, shuffle=True, seed=0)
    columns = fl.to_ndarray(packed.select(["input_ids", "labels", "position_ids"])[:])
    return create_benchmark(context, packed, batch_size, loader.__iter__, columns, "torch")


def prepare_padded_rows(context, document_count=10_000, batch_size=32):
    documents = workloads.generate_sequences(document_count)
    columns = {"input_ids": documents, "labels": np.arange(document_count) % 2}
    store = fl.write(context.directory / "tokens", fl.open(columns))
    pad = {"input_ids": fl.Pad(PAD_TOKEN_ID, mask="attention_mask")}
    loader = fl.DataLoader(store, batch_size, shuffle=True, seed=0, pad=pad)
    # A tokenizer pads lists, so the default format is faster here than "torch".
    options = {"peer_format": None, "processing_class": create_tokenizer()}
    return create_benchmark(context, store, batch_size, loader.__iter__, columns, **options)


def generate_cases():
    yield Case("Under Trainer: packed rows of 2,048 uint16 tokens, batch size 8", prepare_packed_rows)
    yield Case("Under Trainer: 16 to 512 tokens, padded with a mask, batch size 32", prepare_padded_rows)
