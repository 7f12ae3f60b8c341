import functools

import numpy as np
import pytest
import torch
import transformers

import feedline as fl
from feedline.integrations.transformers import format_packed_batch
from tests.support.trainers import (
    VOCABULARY_SIZE,
    create_language_model,
    create_tokenizer,
    create_trainer,
    open_trainer_environment,
)

DOCUMENTS = [np.random.default_rng(length).integers(2, VOCABULARY_SIZE, length) for length in (9, 7, 6, 5, 3, 2, 1, 8)]


def pack_documents(documents=DOCUMENTS, length=24):
    return fl.pack(fl.open({"input_ids": documents, "labels": documents}), ["input_ids", "labels"], length)


@torch.no_grad()
def compute_unpacked_loss(model, documents=DOCUMENTS):
    rows = [torch.from_numpy(document)[None] for document in documents if len(document) > 1]
    total_loss = sum(model(input_ids=row, labels=row).loss * (row.numel() - 1) for row in rows)
    return pytest.approx(total_loss.item() / sum(row.numel() - 1 for row in rows), rel=1e-5)


@torch.no_grad()
def compute_loss(model, inputs):
    return model(**inputs).loss.item()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
def test_packed_loss_equals_loss_of_single_documents(architecture, attention):
    model, batch = create_language_model(architecture, attention), pack_documents()[:]
    batch["attention_mask"] = (batch["segment_ids"] > 0).long()
    expected = compute_unpacked_loss(model)
    assert compute_loss(model, batch) != expected
    assert compute_loss(model, format_packed_batch(batch, attention)) == expected
    assert compute_loss(model, format_packed_batch(batch, model=model)) == expected


def test_model_that_ignores_position_ids_gets_explicit_mask():
    model, batch = create_language_model("mpt", "eager"), pack_documents()[:]
    expected = compute_unpacked_loss(model)
    assert compute_loss(model, batch | {"use_cache": False}) != expected
    assert compute_loss(model, format_packed_batch(batch, "eager")) == expected
    assert compute_loss(model, format_packed_batch(batch, model=model)) == expected


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_sliding_window_is_kept(attention):
    model = create_language_model("mistral", attention, sliding_window=3)
    assert compute_loss(model, format_packed_batch(pack_documents()[:], model=model)) == compute_unpacked_loss(model)


def test_explicit_mask_that_would_replace_sliding_window_is_refused():
    model = create_language_model("mpt", "eager", sliding_window=8)
    with pytest.raises(ValueError, match="sliding_window=8, but a document has 9 tokens"):
        format_packed_batch(pack_documents()[:], model=model)


@pytest.mark.parametrize(
    ("architecture", "options"), [("lfm2", {"layer_types": ["conv", "full_attention"]}), ("bloom", {})]
)
def test_model_that_cannot_separate_documents_is_refused(architecture, options):
    initialized = create_language_model(architecture, "eager", **options)
    model = type(initialized)(initialized.config).to(torch.bfloat16)  # its default weights leak very little
    with pytest.raises(ValueError, match=r"ForCausalLM with attention='eager' gives other outputs.*max_tokens"):
        format_packed_batch(pack_documents()[:], model=model)


def test_probe_keeps_training_modes_and_random_state():
    model = create_language_model("gpt2").to(torch.bfloat16).train()
    model.transformer.h[0].eval()
    modes, random_state = [module.training for module in model.modules()], torch.get_rng_state()
    format_packed_batch(pack_documents()[:], model=model)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)


def test_flash_attention_gets_cumulative_lengths():
    segment_ids = torch.tensor([[1, 1, 1, 2, 0, 0], [1, 1, 1, 1, 1, 1], [1, 1, 2, 2, 2, 2]])
    position_ids = torch.tensor([[0, 1, 2, 0, 0, 0], [0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 3]])
    tokens = torch.full((3, 6), 7, dtype=torch.uint16)
    batch = {"input_ids": tokens, "labels": tokens, "position_ids": position_ids, "segment_ids": segment_ids}
    inputs = format_packed_batch(batch | {"attention_mask": segment_ids > 0}, "flash_attention_2")
    assert inputs["cu_seq_lens_q"].tolist() == inputs["cu_seq_lens_k"].tolist() == [0, 3, 4, 6, 12, 14, 18]
    assert inputs["cu_seq_lens_q"].dtype == torch.int32 and inputs["max_length_q"] == inputs["max_length_k"] == 6
    assert inputs["input_ids"].dtype == torch.int64 and inputs["labels"][0].tolist() == [-100, 7, 7, -100, -100, -100]
    assert not {"attention_mask", "segment_ids"} & set(inputs) and inputs["use_cache"] is False


def test_invalid_arguments_are_refused():
    batch = pack_documents()[:]
    with pytest.raises(ValueError, match=r"attention must be .* found 'flex'"):
        format_packed_batch(batch, "flex")
    with pytest.raises(ValueError, match=r"found the keys \['input_ids'\]"):
        format_packed_batch({"input_ids": batch["input_ids"]})
    with pytest.raises(ValueError, match="attention is 'eager', but model uses 'sdpa'"):
        format_packed_batch(batch, "eager", model=create_language_model("llama"))
    with pytest.raises(TypeError, match="must be or contain a Transformers model"):
        format_packed_batch(batch, model=torch.nn.Linear(1, 1))


def collate_without_boundaries(samples):
    input_ids = torch.stack([sample["input_ids"] for sample in samples])
    return {"input_ids": input_ids, "labels": input_ids.clone(), "attention_mask": torch.ones_like(input_ids)}


@pytest.mark.parametrize(
    ("architecture", "data_collator"), [("llama", None), ("mpt", None), ("llama", collate_without_boundaries)]
)
def test_trainer_separates_documents(architecture, data_collator):
    model, packed = create_language_model(architecture, "eager"), pack_documents()
    expected = compute_unpacked_loss(model)
    arguments = {"max_steps": 1, "use_cache": True}
    with open_trainer_environment() as directory:
        trainer = create_trainer(directory, packed, model, arguments, data_collator=data_collator)
        assert trainer.evaluate(packed)["eval_loss"] == expected
        assert trainer.train().training_loss == expected


def test_plain_trainer_separates_documents_or_refuses_padding_collator():
    model, packed, tokenizer = create_language_model("llama"), pack_documents(), create_tokenizer()
    expected, masking_collator = (
        compute_unpacked_loss(model),
        transformers.DataCollatorForLanguageModeling(tokenizer, False),
    )
    with open_trainer_environment() as directory:
        create_plain_trainer = functools.partial(create_trainer, directory, None, model, None, transformers.Trainer)
        assert create_plain_trainer().evaluate(packed)["eval_loss"] == expected
        for dataset, options in [
            (packed, {"processing_class": tokenizer}),
            (fl.mix([packed], [1]), {"data_collator": masking_collator}),
        ]:
            with pytest.raises(ValueError, match=r"DataCollator\w+ adds an attention_mask to the rows of PackedView"):
                create_plain_trainer(**options).evaluate(dataset)
        create_plain_trainer(processing_class=tokenizer).evaluate(packed.select(["input_ids", "labels"]))
        trainer = create_trainer(directory, None, model, data_collator=masking_collator)
        assert trainer.evaluate(packed)["eval_loss"] == expected


def test_trainer_refuses_to_lose_document_boundaries():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = create_language_model("llama")

        def forward(self, input_ids, labels):
            return self.model(input_ids=input_ids, labels=labels)

    with open_trainer_environment() as directory:
        with pytest.raises(ValueError, match=r"packed rows require the inputs \['position_ids'\]"):
            create_trainer(directory, pack_documents(), Wrapper()).train()
        create_trainer(directory, pack_documents().select(["input_ids", "labels"]), Wrapper()).train()
        data_collator = transformers.DataCollatorWithFlattening()
        with pytest.raises(ValueError, match="document boundaries are lost"):
            create_trainer(directory, pack_documents(), Wrapper().model, data_collator=data_collator).train()


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_loss_of_smollm2(attention):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation=attention)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    texts = [f"Ticket {number}: the purple giraffe audits seven teapots on Mars." for number in (3, 14, 159, 2653)]
    documents = [np.array(tokens) for tokens in tokenizer(texts)["input_ids"]]
    batch, expected = pack_documents(documents, 96)[:], compute_unpacked_loss(model, documents)
    assert compute_loss(model, batch) < expected.expected - 1
    assert compute_loss(model, format_packed_batch(batch, attention)) == expected
    assert compute_loss(model, format_packed_batch(batch, model=model)) == expected
    assert "attention_mask" not in format_packed_batch(batch, model=model.to(torch.bfloat16).model)
