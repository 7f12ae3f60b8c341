"""Each `check_` function runs in one process and on two ranks."""

import itertools
import math
import shutil
import unittest.mock

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers

import feedline as fl
from feedline.integrations.transformers import Trainer, TrainerMixin
from tests.support.framework_jobs import run_job
from tests.support.trainers import (
    RecordingModel,
    create_arguments,
    create_language_model,
    create_tokenizer,
    create_trainer,
    gather_from_ranks,
    get_world_size,
    open_trainer_environment,
)


def create_store(sample_count=37):
    tokens = [np.full(1 + index * 7 % 11, 2 + index % 60) for index in range(sample_count)]
    return fl.open({"id": np.arange(sample_count), "input_ids": tokens, "labels": tokens})


def create_mix(sample_count, epoch_size):
    store = create_store(sample_count)
    halves = [store.subset(slice(sample_count // 2)), store.subset(slice(sample_count // 2, None))]
    return fl.mix(halves, [1, 1], num_samples=epoch_size)


def create_packed_mix():
    store = create_store()
    return fl.mix([fl.pack(part, ["input_ids", "labels"], 12) for part in (store, store.subset(slice(9)))], [2, 1])


class NoisyDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.read_count = 0

    def __len__(self):
        return 21

    def __getitem__(self, index):
        self.read_count += 1
        return {"input_ids": torch.randint(50, (3,)) + 100 * index}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, sample_count=24):
        self.sample_count = sample_count

    def __iter__(self):
        return ({"id": index, "input_ids": [index], "labels": index} for index in range(self.sample_count))


class EpochStopper(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = state.global_step == 2


class StepRecorder(transformers.TrainerCallback):
    def __init__(self):
        self.batch_counts, self.epoch_end_steps = {}, []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.batch_counts[state.global_step] = len(model.batches)

    def on_epoch_end(self, args, state, control, **kwargs):
        self.epoch_end_steps.append(state.global_step)


def collect_ids(trainer):
    """Return the ids that all ranks received, by step and then by rank."""
    steps = itertools.zip_longest(*gather_from_ranks(trainer.model.batches), fillvalue=[])
    return [sample_id for step in steps for batch in step for sample_id in batch]


RESUME_CASES = {
    "store": (create_store, {}, {}),
    "budgeted mix": (lambda: create_mix(64, 26), {}, {"loader_options": {"max_tokens": 22}}),
    "packed mix": (create_packed_mix, {"max_steps": 5, "gradient_accumulation_steps": 3}, {}),
    "random samples": (NoisyDataset, {"num_train_epochs": 1.5}, {}),
    "stream": (Stream, {"max_steps": 5}, {}),
    "grouped by length": (create_store, {"train_sampling_strategy": "group_by_length"}, {}),
    "rebalanced": (lambda: create_store(32), {"train_sampling_strategy": "batch_rebalance"}, {}),
    "stopped epoch": (create_store, {}, {"callbacks": [EpochStopper()]}),
    "saved each epoch": (create_store, {"save_strategy": "epoch"}, {}),
    "with workers and evaluation": (
        NoisyDataset,
        {"dataloader_num_workers": 1, "eval_strategy": "steps", "eval_steps": 2},
        {"eval_dataset": NoisyDataset()},
    ),
}


def check_resume_from_each_checkpoint(directory, case, stride=1):
    create_dataset, arguments, options = RESUME_CASES[case]
    defaults = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    expected = create_trainer(directory, create_dataset(), arguments=defaults | arguments, **options)
    expected.add_callback(recorder := StepRecorder())
    expected.train()
    gather_from_ranks(None)  # all checkpoints are complete
    checkpoints = sorted(directory.glob("checkpoint-*"))
    assert len(checkpoints) > 1
    for checkpoint in checkpoints[::stride]:
        dataset = create_dataset()
        actual = create_trainer(directory, dataset, arguments=defaults | arguments | {"save_strategy": "no"}, **options)
        actual.train(str(checkpoint))
        trained_count = recorder.batch_counts[int(checkpoint.name.split("-")[1])]
        assert actual.model.batches == expected.model.batches[trained_count:], checkpoint.name
        assert torch.equal(actual.model.weight, expected.model.weight), checkpoint.name
        assert actual.state.global_step == expected.state.global_step
        if isinstance(dataset, NoisyDataset) and not actual.args.dataloader_num_workers:
            assert dataset.read_count == sum(map(len, actual.model.batches))


def check_each_sample_once_per_epoch(directory):
    trainer = create_trainer(directory, create_store(), arguments={"gradient_accumulation_steps": 3})
    trainer.train()
    first, second, third = np.reshape(collect_ids(trainer), (3, 37)).tolist()
    assert sorted(first) == sorted(second) == sorted(third) == list(range(37)) and first != second != third
    assert trainer.train_loader.stats()["batches"] == len(trainer.model.batches) and trainer.state.epoch == 3


def check_mix_covers_all_samples(directory):
    trainer = create_trainer(directory, create_mix(128, 32), arguments={"num_train_epochs": 4})
    trainer.train()
    assert sorted(collect_ids(trainer)) == list(range(128))


def check_epochs_of_varying_length_are_whole(directory):
    options = {"loader_options": {"max_tokens": 14}, "callbacks": [recorder := StepRecorder()]}
    arguments = {"num_train_epochs": 8, "gradient_accumulation_steps": 2}
    trainer = create_trainer(directory, create_mix(128, 16), arguments=arguments, **options)
    trainer.train()
    assert len(set(np.diff([0, *recorder.epoch_end_steps]))) > 1
    # One rank's batches of one sample cannot be divided, so a sample may repeat to fill the last step.
    assert set(collect_ids(trainer)) == set(range(128)) and len(collect_ids(trainer)) < 128 + 8 * get_world_size()
    assert trainer.state.global_step == trainer.state.max_steps and not any(trainer.lr_scheduler.get_last_lr())
    trainer = create_trainer(directory, create_mix(128, 16), arguments={"max_steps": 50}, **options)
    assert trainer.train().global_step == 50


def check_batch_size_one_repeats_only_to_fill_last_step(directory):
    arguments = {"per_device_train_batch_size": 1, "num_train_epochs": 1}
    trainer = create_trainer(directory, create_store(5), arguments=arguments)
    trainer.train()
    assert set(ids := collect_ids(trainer)) == set(range(5)) and len(ids) == 4 + get_world_size()


def check_resume_with_other_batch_size(directory):
    arguments = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    first = create_trainer(directory, create_store(), arguments=arguments)
    first.train()
    expected = collect_ids(first)[2 * 4 * get_world_size() :]
    for batch_size, accumulation in [(3, 2), (7, 1)]:
        arguments |= {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        second = create_trainer(directory / "second", create_store(), arguments=arguments)
        second.train(str(directory / "checkpoint-2"))
        assert collect_ids(second) == expected and second.state.global_step == second.state.max_steps
        third = create_trainer(directory, create_store(), arguments=arguments | {"save_strategy": "no"})
        third.train(str(directory / "second" / "checkpoint-3"))
        assert third.model.batches == second.model.batches[accumulation:]
        assert torch.equal(third.model.weight, second.model.weight)


def check_changed_budgeted_mix_has_whole_epochs(directory):
    sources = [fl.open({"input_ids": np.ones((8, length), np.int64)}) for length in (2, 12)]

    def train_on_mix(name, weights, checkpoint=None):
        arguments = {"num_train_epochs": 2, "save_strategy": "steps" if name else "no", "save_steps": 3}
        options = {"loader_options": {"max_tokens": 12}}
        trainer = create_trainer(directory / name, fl.mix(sources, weights, num_samples=8), None, arguments, **options)
        trainer.train(checkpoint and str(directory / checkpoint))
        gather_from_ranks(None)
        assert sum(source["samples"] for source in trainer.train_loader.stats()["sources"]) == 16
        assert trainer.state.epoch == 2 and trainer.state.global_step == trainer.state.max_steps
        return trainer.model

    train_on_mix("first", [1, 1])
    expected = train_on_mix("second", [2, 5], "first/checkpoint-3")
    assert torch.equal(train_on_mix("", [2, 5], "second/checkpoint-6").weight, expected.weight)


def check_checkpoint_inside_step_repeats_that_step(directory):
    class CheckpointRequester(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            for callback in interrupted.callback_handler.callbacks:
                if hasattr(callback, "jit_manager") and state.global_step == 1:
                    callback.jit_manager.is_checkpoint_requested = True

    arguments = {"num_train_epochs": 1, "gradient_accumulation_steps": 2, "enable_jit_checkpoint": True}
    interrupted = create_trainer(directory, create_store(), arguments=arguments, callbacks=[CheckpointRequester()])
    interrupted.train()
    gather_from_ranks(None)
    resumed = create_trainer(directory, create_store(), arguments=arguments)
    resumed.train(True)
    resumed.model.batches[:0] = interrupted.model.batches[:2]
    assert sorted(collect_ids(resumed)) == list(range(37))


def check_each_evaluation_sample_counts_once(directory):
    for sample_count, is_stream in [*itertools.product([1, 5, 8, 9, 14], [False]), (1, True), (13, True)]:
        dataset = Stream(sample_count) if is_stream else create_store(sample_count)
        options = {"loader_options": {"max_tokens": 20}, "compute_metrics": lambda each: {"rows": len(each.label_ids)}}
        trainer = create_trainer(directory, **options)
        metrics, output = trainer.evaluate(dataset), trainer.predict(dataset)
        assert output.predictions.tolist() == list(range(sample_count)) and metrics["eval_rows"] == sample_count
        assert metrics["eval_loss"] == pytest.approx(np.mean((np.arange(sample_count) / 10 - 1) ** 2))
        if not is_stream:
            assert [row[row != -100].tolist() for row in output.label_ids] == [
                row["labels"].tolist() for row in dataset
            ]
    with unittest.mock.patch.object(fl.Store, "is_remote", True):  # ranks would otherwise own contiguous parts
        assert trainer.predict(create_store(14)).predictions.tolist() == list(range(14))


def check_batch_metrics_see_each_sample_once(directory):
    ids = []

    def compute_metrics(prediction, compute_result):
        ids.extend(prediction.predictions.tolist())
        return {"rows": len(ids)} if compute_result else None

    trainer = create_trainer(directory, arguments={"batch_eval_metrics": True}, compute_metrics=compute_metrics)
    assert trainer.evaluate(create_store(11))["eval_rows"] == 11 and ids == list(range(11))


def check_objects_are_gathered_once(directory):
    class DetectionModel(RecordingModel):
        def forward(self, input_ids, id, labels):
            return super().forward(input_ids, id)

    def collate_boxes(samples):
        batch = {key: torch.tensor([sample["id"] for sample in samples]) for key in ("input_ids", "id")}
        return batch | {"labels": [{"boxes": torch.full((1 + index % 3,), index)} for index in batch["id"].tolist()]}

    arguments = {"eval_use_gather_object": True, "eval_do_concat_batches": False}
    trainer = create_trainer(directory, None, DetectionModel(), arguments, data_collator=collate_boxes)
    for dataset in (create_store(11), Stream(11)):
        output = trainer.predict(dataset)
        assert [labels["boxes"][0] for step in output.label_ids for labels in step] == list(range(11))
        assert np.concatenate(output.predictions).tolist() == list(range(11))


def check_classifier_predicts_as_on_single_samples(directory):
    model = create_language_model("bert", model_class="AutoModelForSequenceClassification")
    samples = [{"input_ids": row["input_ids"].tolist(), "label": int(row["id"]) % 2} for row in create_store(13)]
    options = {"arguments": {"dataloader_num_workers": 1}, "processing_class": create_tokenizer()}
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([sample["input_ids"]])).logits for sample in samples])
    for dataset in (samples, fl.open(pa.Table.from_pylist(samples))):
        output = create_trainer(directory, None, model, **options).predict(dataset)
        torch.testing.assert_close(torch.from_numpy(output.predictions), expected, atol=1e-4, rtol=1e-4)
        assert output.label_ids.tolist() == [sample["label"] for sample in samples]


def check_generation_with_seq2seq_trainer(directory):
    class GeneratingTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    config = {"d_ff": 8, "d_kv": 4, "num_decoder_layers": 2, "decoder_start_token_id": 1}
    model = create_language_model("t5", "eager", "AutoModelForSeq2SeqLM", **config)
    options = {"predict_with_generate": True, "generation_max_length": 4}
    args, store = create_arguments(directory, transformers.Seq2SeqTrainingArguments, **options), create_store(9)
    expected = [model.generate(row["input_ids"][None], max_length=4)[0].tolist() for row in store]
    predictions = GeneratingTrainer(model, args).predict(store).predictions.tolist()
    assert len(predictions) == 9 and [row[: len(tokens)] for row, tokens in zip(predictions, expected)] == expected


def check_language_model_loss_is_independent_of_ranks(directory):
    model, store = create_language_model("llama"), create_store(30)
    packed = fl.pack(store, ["input_ids", "labels"], 24)
    with torch.no_grad():
        rows = [row["input_ids"][None] for row in store if len(row["input_ids"]) > 1]
        total_loss = sum(model(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
        batches = list(fl.DataLoader(store.select(["input_ids", "labels"]), 7, pad=0))
        evaluation_loss = sum(model(**batch).loss.item() * len(batch["labels"]) for batch in batches) / 30
    accumulation = math.ceil(len(packed) / 2 / get_world_size())
    arguments = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation}
    trainer = create_trainer(directory, packed, model, arguments | {"per_device_eval_batch_size": 7})
    assert trainer.evaluate(store)["eval_loss"] == pytest.approx(evaluation_loss, rel=1e-5)
    losses = gather_from_ranks(trainer.train().training_loss)
    assert np.mean(losses) == pytest.approx(total_loss / sum(row.numel() - 1 for row in rows), rel=1e-5)


def check_loader_of_subclass(directory):
    def create_subclass(shard):
        class BudgetTrainer(Trainer):
            def get_train_dataloader(self):
                return fl.DataLoader(create_store(), None, True, max_tokens=30, length="labels", pad=0, shard=shard)

        return BudgetTrainer

    arguments = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 7}
    expected, actual = (create_trainer(directory, None, None, arguments, create_subclass(True)) for _ in range(2))
    expected.train()
    assert sorted(collect_ids(expected)) == sorted(2 * list(range(37)))
    actual.train(str(directory / "checkpoint-7"))
    assert actual.model.batches == expected.model.batches[7:]
    if get_world_size() > 1:
        with pytest.raises(ValueError, match="each of 2 ranks would read all samples; pass shard=True"):
            create_trainer(directory, trainer_class=create_subclass(False)).train()


CHECKS = {name.removeprefix("check_"): (check,) for name, check in globals().items() if name.startswith("check_")}
del CHECKS["resume_from_each_checkpoint"]
CHECKS |= {f"resume {case}": (check_resume_from_each_checkpoint, case) for case in RESUME_CASES}
CHECKS |= {
    f"resume {case} sparsely": (check_resume_from_each_checkpoint, case, 3) for case in ("packed mix", "budgeted mix")
}
# The checks of the default suite. The others are slow tests.
ONE_PROCESS_CHECKS = {"resume packed mix sparsely", "resume random samples", "resume stream", "resume stopped epoch"}
ONE_PROCESS_CHECKS |= {"resume_with_other_batch_size", "epochs_of_varying_length_are_whole", "mix_covers_all_samples"}
ONE_PROCESS_CHECKS |= {"checkpoint_inside_step_repeats_that_step", "each_evaluation_sample_counts_once"}
ONE_PROCESS_CHECKS |= {"changed_budgeted_mix_has_whole_epochs"}
RANK_CHECKS = {
    "resume budgeted mix sparsely",
    "each_sample_once_per_epoch",
    "mix_covers_all_samples",
    "loader_of_subclass",
}
RANK_CHECKS |= {"each_evaluation_sample_counts_once", "batch_metrics_see_each_sample_once"}
RANK_CHECKS |= {"language_model_loss_is_independent_of_ranks", "batch_size_one_repeats_only_to_fill_last_step"}


def run_check(name):
    check, *arguments = CHECKS[name]
    with open_trainer_environment() as directory:
        check(directory, *arguments)


def mark_slow_checks(default_names):
    return [pytest.param(name, marks=[] if name in default_names else pytest.mark.slow) for name in CHECKS]


@pytest.mark.parametrize("name", mark_slow_checks(ONE_PROCESS_CHECKS))
def test_one_process(name):
    run_check(name)


@pytest.mark.parametrize("name", mark_slow_checks(RANK_CHECKS))
def test_ranks(name):
    run_job(2, "test_trainer.run_check", name)


def test_rank_without_own_state_file_resumes_from_another():
    run_job(2, "test_trainer.resume_without_own_state_file")


def resume_without_own_state_file():
    with open_trainer_environment() as directory:
        arguments = {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 3}
        first = create_trainer(directory, create_store(), arguments=arguments)
        first.train()
        expected = collect_ids(first)[3 * 4 * 2 :]
        (directory / "checkpoint-3" / "feedline_loader_1.pt").unlink(missing_ok=True)
        second = create_trainer(directory, create_store(), arguments={"num_train_epochs": 1})
        second.train(str(directory / "checkpoint-3"))
        assert collect_ids(second) == expected


def test_checkpoint_of_other_trainer_or_data_is_refused():
    with open_trainer_environment() as directory:
        arguments = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        create_trainer(directory, create_store(), arguments=arguments).train()
        shutil.rmtree(directory / "checkpoint-4")
        with pytest.raises(ValueError, match="samples was 37 and is 20"):
            create_trainer(directory, create_store(20), arguments=arguments).train(True)
        (directory / "checkpoint-2" / "feedline_loader_0.pt").unlink()
        with pytest.raises(ValueError, match=r"has no loader state .* set ignore_data_skip=True"):
            create_trainer(directory, create_store(), arguments=arguments).train(True)
        model = RecordingModel()
        create_trainer(directory, create_store(20), model, arguments | {"ignore_data_skip": True}).train(True)
        assert len(model.batches) == 2


def test_mix_resumes_with_new_weights():
    def create_weighted_trainer(weights):
        store = create_store(128)
        mixed = fl.mix([store.subset(slice(64)), store.subset(slice(64, None))], weights, num_samples=32)
        arguments = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
        return create_trainer(directory, mixed, arguments=arguments)

    with open_trainer_environment() as directory:
        first, scaled, reweighted = map(create_weighted_trainer, [[3, 1], [0.75, 0.25], [1, 3]])
        first.train()
        for trainer in (scaled, reweighted):
            trainer.train(str(directory / "checkpoint-3"))
        assert scaled.model.batches == first.model.batches[3:]
        ids = collect_ids(first)[:12] + collect_ids(reweighted)
        assert len(ids) == len(set(ids)) == 64 and np.mean(np.array(ids[-32:]) >= 64) == 0.75
