"""Running and training imported models gives what transformers gives."""

import json
from pathlib import Path

import pytest
import torch
from checkpoint_support import convert
from downloads import download
from safetensors.torch import load_file
from test_hugging_face import MODELS, load_strictly, make_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The history of the particle accelerator begins with"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"


def greedy(bevatron, folder, prompt, count, logits_file, *flags):
    """Our continuation's JSON, and the logits behind each of its tokens."""
    # A Path is passed as one word.
    options = ["--prompt", Path(prompt), "--tokens", count, "--logits-file", logits_file, *flags]
    result = bevatron("generate --temperature 0 --json --load", folder, *options)
    return json.loads(result.stdout), load_file(logits_file)["logits"]


@torch.no_grad()
def logits_after(model, prompt_ids, new_ids):
    return model(torch.tensor([prompt_ids + new_ids[:-1]])).logits[0, -len(new_ids) :]


@torch.no_grad()
def loss_on(model, batch):
    logits = model.eval()(torch.tensor(batch["tokens"])).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).flatten()).item()


def published(name):
    return download(name, "*.json", "merges.txt", "model.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_each_family_gives_the_same_logits(bevatron, tmp_path, name):
    model = make_model(name)
    model.save_pretrained(tmp_path / "hf")
    tokenizer = "--tokenizer-type NullTokenizer --vocab-size 399"
    ours, logits = greedy(bevatron, tmp_path / "hf", "5 77 301", 5, tmp_path / "logits", tokenizer)
    expected = logits_after(model, [5, 77, 301], ours["token_ids"])
    assert (logits - expected).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_runs_trains_and_goes_back(bevatron, tmp_path, name):
    source = published(name)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    new_ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, -24:].tolist()
    ours, logits = greedy(bevatron, source, PROMPT, 24, tmp_path / "logits", "--sft-template none")
    assert ours == {"text": tokenizer.decode(new_ids), "token_ids": new_ids}
    difference = (logits - logits_after(model, prompt.input_ids[0].tolist(), new_ids)).abs().max()
    print(f"{name}: logits differ by at most {difference:.1e}")
    assert difference < 1e-3

    text = Path(__file__).parents[2] / "LICENSE"
    bevatron(
        "preprocess --append-eod --load", source, "--input", text, "--output-prefix", tmp_path / "d"
    )
    run = [
        *("--load", source, "--data-path", tmp_path / "d_text_document", NO_DROPOUT),
        "--split 1 --seq-length 32 --micro-batch-size 1 --train-iters 11 --lr 1e-4",
    ]
    saving = ["--save", tmp_path / "run", "--save-interval 10 --no-save-optim"]
    bevatron("train --exit-interval 10", *run, *saving, "--metrics-file", tmp_path / "metrics")
    resuming = ["--load", tmp_path / "run", "--no-load-optim"]
    bevatron("train", *run, *resuming, "--metrics-file", tmp_path / "metrics")
    losses = [json.loads(line)["loss"] for line in (tmp_path / "metrics").read_text().splitlines()]
    batches = [json.loads(line) for line in bevatron("batches --json", *run).stdout.splitlines()]

    folder = convert(bevatron, tmp_path / "run", tmp_path / "hf", "hf", "--dtype fp32")
    exported = load_strictly(folder)
    assert losses[0] == pytest.approx(loss_on(model, batches[0]), abs=1e-4)
    assert losses[10] == pytest.approx(loss_on(exported, batches[10]), abs=1e-4)
    assert losses[10] < loss_on(model, batches[10]) - 0.1
