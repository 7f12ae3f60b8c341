import datasets
import numpy as np
import pytest
import torch
import transformers

import feedline as fl
from feedline.integrations.transformers import Trainer, TrainerMixin
from tests.support.helpers import assert_same, collect_ids, run_python
from tests.support.trainers import (
    create_arguments,
    create_language_model,
    create_tokenizer,
    create_trainer,
    open_trainer_environment,
)

TOKENS = [list(range(3, 4 + index % 5)) for index in range(10)]
COLUMNS = {"id": list(range(10)), "input_ids": TOKENS, "label": [0, 1] * 5, "text": ["a"] * 10, "score": [0.5] * 10}


@pytest.fixture
def directory():
    with open_trainer_environment() as output_directory:
        yield output_directory


@pytest.fixture
def store():
    return fl.open(datasets.Dataset.from_dict(COLUMNS))


def read_evaluation_batches(trainer, dataset):
    return [dict(sorted(batch.items())) for batch in trainer.get_eval_dataloader(dataset)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 4])
def test_store_batches_equal_those_of_padding_collator(directory, store, side, multiple, monkeypatch):
    tokenizer, dataset = create_tokenizer(padding_side=side), datasets.Dataset.from_dict(COLUMNS)
    options = {"processing_class": tokenizer}
    if multiple:
        options["data_collator"] = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=multiple)
    plain_trainer = create_trainer(directory, trainer_class=transformers.Trainer, **options)
    expected, trainer = read_evaluation_batches(plain_trainer, dataset), create_trainer(directory, **options)
    assert list(expected[0]) == ["attention_mask", "id", "input_ids", "labels"]
    assert_same(read_evaluation_batches(trainer, dataset), expected)
    assert_same(read_evaluation_batches(trainer, store.map(dict)), expected)
    monkeypatch.delattr(fl.Store, "__getitem__")  # a store is read a batch at a time
    assert_same(read_evaluation_batches(trainer, store), expected)


@pytest.mark.parametrize("remove_unused_columns", [True, False])
def test_store_batches_equal_those_of_default_collator(directory, remove_unused_columns):
    dataset = datasets.Dataset.from_dict(COLUMNS | {"input_ids": [[1, 2]] * 10, "label": [0.25] * 10})
    arguments = {"remove_unused_columns": remove_unused_columns}
    expected = read_evaluation_batches(create_trainer(directory, None, None, arguments, transformers.Trainer), dataset)
    store = fl.write(directory / "store", list(dataset))
    actual = read_evaluation_batches(create_trainer(directory, arguments=arguments), store)
    assert_same(actual, expected)


def test_uint16_tokens_are_padded_with_mask_and_ignored_labels(directory):
    tokens = [np.array(row, np.uint16) for row in TOKENS[:2]]
    store = fl.open({"input_ids": tokens, "labels": tokens})
    for options, fill_value in [({}, 0), ({"pad": 9}, 9), ({"pad": {"input_ids": 8}}, 8)]:
        (batch,) = create_trainer(directory, loader_options=options).get_eval_dataloader(store)
        expected = {"input_ids": [[3, fill_value], [3, 4]], "labels": [[3, -100], [3, 4]]}
        assert fl.to_list(batch) == expected | {"attention_mask": [[1, 0], [1, 1]]}
        assert {value.dtype for value in batch.values()} == {torch.int64}


@pytest.mark.parametrize("remove_unused_columns", [True, False])
def test_data_collator_receives_samples(directory, store, remove_unused_columns):
    arguments = {"remove_unused_columns": remove_unused_columns}
    trainer = create_trainer(directory, arguments=arguments, data_collator=lambda samples: sorted(samples[0]))
    expected = ["id", "input_ids", "label"] if remove_unused_columns else sorted(COLUMNS)
    for dataset in (store, store.map(dict), list(store), datasets.Dataset.from_dict(COLUMNS)):
        assert next(iter(trainer.get_eval_dataloader(dataset))) == expected


def test_transform_and_length_may_use_fields_that_model_does_not_accept(directory):
    store = fl.open({"id": np.arange(6), "tokens": np.ones((6, 2), np.uint16), "frames": np.full(6, 5)})
    options = {"transform": lambda batch: batch | {"input_ids": batch["tokens"]}, "max_tokens": 10, "length": "frames"}
    trainer = create_trainer(directory, store, arguments={"num_train_epochs": 1}, loader_options=options)
    trainer.train()
    assert list(map(len, trainer.model.batches)) == [2, 2, 2]


def test_order_follows_seeds_and_sampling_strategy(directory, store):
    def read_order(**arguments):
        return collect_ids(create_trainer(directory, store, arguments=arguments).get_train_dataloader())

    assert read_order(seed=1) == read_order(seed=2, data_seed=1) != read_order(seed=2)
    assert read_order(train_sampling_strategy="sequential") == list(range(10))
    assert len(read_order(dataloader_drop_last=True)) == 8


def test_sampler_of_subclass_is_used(directory, store):
    class ReversingTrainer(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return list(range(9, -1, -1))

    trainer = create_trainer(directory, store, trainer_class=ReversingTrainer)
    assert collect_ids(trainer.get_train_dataloader()) == list(range(9, -1, -1))


def test_worker_arguments_are_used(directory, store):
    arguments = {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 3, "dataloader_persistent_workers": True}
    mixed = fl.mix([store, store], [1, 1], num_samples=4)
    trainer = create_trainer(directory, arguments=arguments, eval_dataset=mixed, data_collator=lambda samples: samples)
    loader = trainer.get_eval_dataloader()
    assert (loader.num_workers, loader.prefetch_factor, loader.persistent_workers) == (1, 3, True)
    expected = list(loader)
    assert trainer.get_eval_dataloader() is loader and trainer.get_eval_dataloader(store) is not loader
    assert_same(list(loader), expected)
    loader.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader_options": {"batch_size": 2}}, "must not have the key 'batch_size'; set per_device_train_batch_size"),
        ({"loader_options": {"max_token": 2}}, "has the key 'max_token', but the valid keys are"),
        ({"loader_options": {"pad": 0}, "data_collator": list}, "pass only one of them"),
        ({"dataset": fl.open({"other": np.arange(4)})}, r"none of the dataset's fields \['other'\] is an input"),
        ({"dataset": fl.DataLoader([1])}, "expected a dataset, found a DataLoader"),
        ({"arguments": {"per_device_train_batch_size": 11, "dataloader_drop_last": True}}, "10 samples, which give no"),
    ],
)
def test_invalid_options_are_refused(directory, store, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_trainer(directory, **{"dataset": store} | options).train()


def test_mixin_after_trainer_class_is_refused():
    with pytest.raises(TypeError, match=r"class MisorderedTrainer\(TrainerMixin, Trainer\)"):

        class MisorderedTrainer(transformers.Trainer, TrainerMixin):
            pass


@pytest.mark.slow
def test_transformers_is_imported_on_first_use():
    code = """
        import sys
        import feedline.integrations
        assert feedline.DataLoader and "transformers" not in sys.modules
        assert feedline.integrations.transformers.Trainer.__name__ == "Trainer"
    """
    run_python(code)


@pytest.mark.slow
@pytest.mark.parametrize("loader_options", [None, {"max_tokens": 24}])
def test_mixin_resumes_sft_trainer_exactly(directory, loader_options):
    trl = pytest.importorskip("trl")

    class FeedlineSFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    def create_sft_trainer():
        options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
        args = create_arguments(directory, trl.SFTConfig, bf16=False, **options)
        texts = [" ".join(f"t{3 + index + offset}" for offset in range(2 + index % 7)) for index in range(21)]
        dataset = datasets.Dataset.from_dict({"text": texts})
        options = {"train_dataset": dataset, "eval_dataset": dataset, "processing_class": create_tokenizer()}
        return FeedlineSFTTrainer(create_language_model("llama"), args, loader_options=loader_options, **options)

    expected, actual = create_sft_trainer(), create_sft_trainer()
    initial_loss = expected.evaluate()["eval_loss"]
    expected.train()
    actual.train(str(directory / "checkpoint-2"))
    assert isinstance(actual.train_loader, fl.DataLoader) and actual.evaluate()["eval_loss"] < initial_loss
    assert_same(actual.model.state_dict(), expected.model.state_dict())
