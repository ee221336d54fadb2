"""Every registered family against transformers. A new one needs no line here."""

import json
import re

import pytest
import torch
from checkpoint_support import convert, refusal
from conftest import ROOT
from test_hugging_face import SIZES, load_strictly
from test_transformers import greedy, logits_after
from transformers import AutoConfig, AutoModelForCausalLM

FAMILIES = sorted(file.stem for file in (ROOT / "src/formats/hugging_face/families").glob("*.cpp"))
TOKENIZER = "--tokenizer-type NullTokenizer --vocab-size 399"
RUN = f"""{TOKENIZER} --mock-data --seq-length 16 --micro-batch-size 2 --global-batch-size 4
--train-iters 1 --optimizer sgd --lr 1 --lr-decay-style constant --weight-decay 0 --clip-grad 0
--hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --finetune"""
LAYOUTS = {
    "alone": "",
    "split": """--nproc 4 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
        --sequence-parallel --recompute-granularity full --recompute-method uniform
        --recompute-num-layers 1""",
}


def saved_model(family, folder, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, bos_token_id=None, eos_token_id=0, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model.eval()


def test_each_file_is_registered(bevatron, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "config.json").write_text('{"model_type": "unheard_of"}')
    message = refusal(bevatron, tmp_path / "hf", tmp_path / "out")
    assert sorted(re.search("only (.*) are supported", message)[1].split(", ")) == FAMILIES


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_generates_trains_and_goes_back(bevatron, tmp_path, family, layout):
    source, run = tmp_path / "hf", tmp_path / "run"
    model = saved_model(family, source)
    ours, logits = greedy(bevatron, source, "5 77 301", 5, tmp_path / "logits", TOKENIZER)
    assert (logits - logits_after(model, [5, 77, 301], ours["token_ids"])).abs().max() < 1e-4

    # One step of SGD at a rate of 1 shows every gradient in the exported weights.
    batch = json.loads(bevatron("batches --json", RUN, "--load", source).stdout)
    saving = ["--save-interval 1 --save", run, "--metrics-file", tmp_path / "metrics"]
    bevatron("train", RUN, LAYOUTS[layout], "--load", source, *saving)
    predicted = model(torch.tensor(batch["tokens"])).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(predicted, torch.tensor(batch["labels"]).flatten())
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert json.loads((tmp_path / "metrics").read_text())["loss"] == pytest.approx(loss.item())
    exported = load_strictly(convert(bevatron, run, tmp_path / "out", "hf"))
    assert type(exported) is type(model)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_an_export_keeps_its_family_and_its_dropout(bevatron, tmp_path):
    for family, settings in dict(
        mistral=dict(sliding_window=None), gpt2=dict(embd_pdrop=0)
    ).items():
        saved_model(family, tmp_path / family, **settings)
        run = tmp_path / f"{family}-run"
        flags = RUN.replace("--hidden-dropout 0", "")
        bevatron("train", flags, "--load", tmp_path / family, "--save-interval 1 --save", run)
        out = convert(bevatron, run, tmp_path / f"{family}-out", "hf")
        written = json.loads((out / "config.json").read_text())
        assert written | settings | dict(model_type=family) == written


FRESH = f"""{TOKENIZER} --mock-data --seq-length 16 --micro-batch-size 2 --train-iters 2 --lr 0.1
--eval-iters 0 --num-layers 2 --hidden-size 32 --ffn-hidden-size 40 --num-attention-heads 4
--save-interval 2 --save"""


def test_an_option_that_a_format_lacks_is_refused(bevatron, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    bevatron("train --qk-layernorm --embedding-dropout 0.25", FRESH, run)
    assert "--embedding-dropout 0.25" in bevatron("inspect", run).stdout
    assert "--qk-layernorm" in refusal(bevatron, run, out, "hf", status=2)
    assert "--embedding-dropout 0.25" in refusal(bevatron, run, out, "megatron", status=2)
    convert(bevatron, run, out, "megatron", "--no-save-optim")

    bevatron("train --embedding-dropout 0.1", FRESH, tmp_path / "usual")
    convert(bevatron, tmp_path / "usual", tmp_path / "usual-out", "megatron")


def test_the_gains_of_heads_follow_interleaved_rotary_channels(bevatron, tmp_path):
    model = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
    model += " --rotary-interleaved --qk-layernorm --embedding-dropout 0.25"
    bevatron("train", model, FRESH, tmp_path / "run")
    exported = load_strictly(convert(bevatron, tmp_path / "run", tmp_path / "out", "hf"))
    ours, logits = greedy(bevatron, tmp_path / "run", "5 77 301", 5, tmp_path / "logits")
    assert (logits - logits_after(exported, [5, 77, 301], ours["token_ids"])).abs().max() < 1e-4
