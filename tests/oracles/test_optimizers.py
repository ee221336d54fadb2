"""Each --optimizer takes the steps that PyTorch's takes, and resumes on another layout."""

import pytest
import torch
from checkpoint_support import convert, json_lines, refusal
from test_hugging_face import load_strictly, make_model

RULES = {
    "adam": ("--adam-beta2 0.95", lambda groups: torch.optim.AdamW(groups, 0.01, (0.9, 0.95))),
    "sgd": ("--sgd-momentum 0.8", lambda groups: torch.optim.SGD(groups, 0.01, momentum=0.8)),
}
RUN = """--tokenizer-type NullTokenizer --vocab-size 399 --mock-data --seq-length 16
--micro-batch-size 2 --global-batch-size 4 --train-iters 6 --lr 0.01 --lr-decay-style constant
--weight-decay 0.3 --clip-grad 0.5 --eval-iters 0 --save-interval 3"""


@pytest.fixture
def source(tmp_path):
    make_model("llama3").save_pretrained(tmp_path / "hf")
    return tmp_path / "hf"


@pytest.mark.parametrize("name", RULES)
def test_steps_are_pytorchs(bevatron, tmp_path, source, name):
    flags, make_optimizer = RULES[name]
    run = [RUN, "--optimizer", name, flags, "--metrics-file", tmp_path / "metrics"]
    start = ["--finetune --load", source]
    batches = json_lines(bevatron("batches --json", RUN, *start).stdout)
    bevatron("train --exit-interval 3", *run, *start, "--save", tmp_path / "run")
    layout = "--nproc 4 --tensor-model-parallel-size 2 --use-distributed-optimizer"
    bevatron("train", layout, *run, "--load", tmp_path / "run", "--save", tmp_path / "run")

    model = load_strictly(source)
    decayed = [weight for weight in model.parameters() if weight.dim() > 1]
    vectors = [weight for weight in model.parameters() if weight.dim() == 1]
    optimizer = make_optimizer(
        [dict(params=decayed, weight_decay=0.3), dict(params=vectors, weight_decay=0)]
    )
    for batch, ours in zip(batches, json_lines((tmp_path / "metrics").read_text()), strict=True):
        optimizer.zero_grad()
        logits = model(torch.tensor(batch["tokens"])).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert norm > 0.5
        expected = (loss.item(), norm.item())
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(expected, rel=1e-5)
    if name == "sgd":  # Adam makes much of the rounding in gradients that are nearly zero.
        trained = load_strictly(convert(bevatron, tmp_path / "run", tmp_path / "out", "hf"))
        torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-6, rtol=0)


def test_one_rules_state_is_not_taken_for_anothers(bevatron, tmp_path, source):
    run = tmp_path / "run"
    bevatron(
        "train --optimizer sgd --exit-interval 3 --finetune --load", source, RUN, "--save", run
    )
    assert "SGD after 3 steps" in bevatron("inspect", run).stdout
    assert "--no-save-optim" in refusal(bevatron, run, tmp_path / "out", to="megatron", status=2)
    message = bevatron("train --load", run, RUN, status=2).stderr
    assert "--optimizer sgd" in message and "--no-load-optim" in message
    bevatron("train --no-load-optim --load", run, RUN)

    (tmp_path / "ds.json").write_text('{"optimizer": {"type": "AdamW"}}')
    deepspeed = ["--deepspeed --deepspeed_config", tmp_path / "ds.json"]
    message = bevatron("train --optimizer sgd --load", run, RUN, *deepspeed, status=2).stderr
    assert "optimizer.type" in message
