import json
import runpy
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

import feedline as fl
from tests.support.helpers import ROOT, assert_same, run_torchrun, start_torchrun, wait_until
from tests.support.trainers import create_language_model, create_tokenizer, open_trainer_environment

SCRIPT = "examples/fine_tune.py"


def create_inputs(directory, document_count):
    """Write documents that count upwards, and a model with dropout. Return the options that all runs share."""
    texts = [" ".join(f"t{3 + index % 50 + step}" for step in range(2 + index % 9)) for index in range(document_count)]
    (directory / "input.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    create_language_model("gpt2").save_pretrained(directory / "initial")
    create_tokenizer().save_pretrained(directory / "initial")
    return [f"--model={directory / 'initial'}", "--length=32", "--learning-rate=0.03", str(directory / "input.jsonl")]


def load_results(output_directory):
    loss = json.loads((output_directory / "eval_results.json").read_text())["eval_loss"]
    return loss, load_file(output_directory / "model" / "model.safetensors")


def test_resumes_from_last_complete_checkpoint():
    example = runpy.run_path(str(ROOT / SCRIPT))
    with open_trainer_environment() as directory:
        arguments = [*create_inputs(directory, 200), str(directory / "run"), "--save-steps=3"]
        example["fine_tune"](example["parse_options"](arguments))
        expected = load_results(directory / "run")
        assert fl.open(directory / "run" / "tokens").schema["input_ids"].dtype == torch.uint16
        shutil.rmtree(directory / "run" / "model")
        (directory / "run" / "checkpoint-6" / "trainer_state.json").unlink()
        example["fine_tune"](example["parse_options"](arguments))
        assert_same(load_results(directory / "run"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [1, 2])
def test_resumes_exactly_after_sigkill(tmp_path, rank_count):
    arguments = [rank_count, SCRIPT, "--epochs=2", "--save-steps=7", *create_inputs(tmp_path, 3000 * rank_count)]
    run_torchrun(*arguments, tmp_path / "uninterrupted")
    with start_torchrun(*arguments, tmp_path / "resumed") as launcher:
        assert wait_until((tmp_path / "resumed" / "checkpoint-21").exists, 200)
        for process in [*psutil.Process(launcher.pid).children(), launcher]:
            process.kill()
    state_path = next((tmp_path / "resumed").glob("checkpoint-*/trainer_state.json"))
    assert 0 < json.loads(state_path.read_text())["epoch"] < 1
    run_torchrun(*arguments, tmp_path / "resumed")
    assert_same(load_results(tmp_path / "resumed"), load_results(tmp_path / "uninterrupted"))
    assert load_results(tmp_path / "resumed")[0] < 3  # a uniform prediction has a loss of 4.16
