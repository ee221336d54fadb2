"""Muon, Lion and the vocabulary's own rates against their formulas in float64."""

import math

import pytest
import torch
from checkpoint_support import convert, json_lines
from test_hugging_face import load_strictly, make_model

STEPS = 5
RUN = f"""--tokenizer-type NullTokenizer --vocab-size 399 --mock-data --seq-length 16
--micro-batch-size 2 --global-batch-size 4 --train-iters {STEPS} --lr 0.002 --min-lr 0.001
--lr-decay-style linear --weight-decay 0.3 --clip-grad 0.5 --adam-eps 1e-4 --eval-iters 0"""
EXACT = "--optimizer muon --muon-fp32-matmul-prec high"

SIMPLE = (3.4445, -4.7750, 2.0315)
QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]
CASES = {
    "defaults": (EXACT, {}),
    "fused": (
        f"{EXACT} --muon-no-split-qkv --muon-nesterov --muon-momentum 0.8 --muon-num-ns-steps 6 "
        "--muon-scale-mode unit_rms_norm --decoupled-lr 0.01 --decoupled-min-lr 0.002",
        dict(
            fuse_qkv=True,
            nesterov=True,
            beta=0.8,
            polynomials=[*QUINTIC, QUINTIC[0]],
            scale=lambda rows, cols: math.sqrt(rows / cols),
            vocabulary_rates=(0.01, 0.002),
        ),
    ),
    "lion": (
        f"{EXACT} --muon-scalar-optimizer lion --muon-coefficient-type deepseekv4 "
        "--muon-num-ns-steps 10 --muon-scale-mode shape_scaling --muon-extra-scale-factor 3",
        dict(
            lion=True,
            polynomials=[SIMPLE] * 8 + [(2, -1.5, 0.5)] * 2,
            scale=lambda rows, cols: 3 * math.sqrt(max(1, rows / cols)),
        ),
    ),
}


class Reference:
    def __init__(
        self,
        model,
        *,
        fuse_qkv=False,
        nesterov=False,
        beta=0.9,
        polynomials=QUINTIC,
        scale=lambda rows, cols: math.sqrt(max(rows, cols)),
        vocabulary_rates=(0.002, 0.001),
        lion=False,
    ):
        vars(self).update(locals())
        self.matrices = []
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
            groups = [qkv] if fuse_qkv else [[one] for one in qkv]
            groups += [[attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
            self.matrices += [[linear.weight for linear in group] for group in groups]
        self.vocabulary = {model.get_input_embeddings().weight, model.lm_head.weight}
        self.others = [*self.vocabulary, *(w for w in model.parameters() if w.dim() == 1)]
        self.mean, self.square = {}, {}

    def orthogonalize(self, x):
        if x.shape[0] > x.shape[1]:
            return self.orthogonalize(x.T).T
        x = x / x.norm().clamp(min=1e-7)
        for a, b, c in self.polynomials:
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        return x

    def other_direction(self, weight, step):
        mean, grad = self.mean.get(weight, 0), weight.grad
        if self.lion:
            self.mean[weight] = 0.98 * mean + 0.02 * grad
            return (0.95 * mean + 0.05 * grad).sign()
        mean = self.mean[weight] = 0.9 * mean + 0.1 * grad
        square = self.square[weight] = 0.999 * self.square.get(weight, 0) + 0.001 * grad**2
        return mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-4)

    @torch.no_grad()
    def step(self, step):
        def move(weight, direction):
            high, low = self.vocabulary_rates if weight in self.vocabulary else (0.002, 0.001)
            rate = high + (low - high) * (step - 1) / STEPS
            weight -= rate * (direction + (0.3 * weight if weight.dim() > 1 else 0))

        for group in self.matrices:
            grad = torch.cat([weight.grad for weight in group])
            mean = self.beta * self.mean.get(group[0], 0) + (1 - self.beta) * grad
            self.mean[group[0]] = mean
            aim = (1 - self.beta) * grad + self.beta * mean if self.nesterov else mean
            direction = self.scale(*aim.shape) * self.orthogonalize(aim)
            for weight, part in zip(group, direction.split([len(w) for w in group]), strict=True):
                move(weight, part)
        for weight in self.others:
            move(weight, self.other_direction(weight, step))


def train_reference(source, batches, options):
    model = load_strictly(source).double()
    reference = Reference(model, **options)
    losses = []
    for step, batch in enumerate(batches, 1):
        model.zero_grad()
        logits = model(torch.tensor(batch["tokens"])).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]).flatten())
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        reference.step(step)
        losses.append(loss.item())
    return model.state_dict(), losses


def errors_of(bevatron, tmp_path, flags, options):
    """Of the losses, and of each tensor's change in norm. The run moves to 8 ranks on the way."""
    source, run, metrics = tmp_path / "hf", tmp_path / "run", tmp_path / "metrics"
    make_model("llama3").save_pretrained(source)
    start = ["--finetune --load", source]
    batches = json_lines(bevatron("batches --json", RUN, *start).stdout)
    common = [RUN, flags, "--metrics-file", metrics, "--save-interval 2 --save", run]
    bevatron("train --exit-interval 2", *common, *start)
    layout = "--nproc 8 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    bevatron("train --use-megatron-fsdp", layout, *common, "--load", run)
    assert "Muon with" in bevatron("inspect", run).stdout

    expected, losses = train_reference(source, batches, options)
    before = load_strictly(source).state_dict()
    ours = load_strictly(convert(bevatron, run, tmp_path / "out", "hf")).state_dict()
    lines = json_lines(metrics.read_text())
    loss_error = max(abs(line["loss"] / loss - 1) for line, loss in zip(lines, losses, strict=True))
    return loss_error, {
        name: float((ours[name] - weight).norm() / (weight - before[name]).norm())
        for name, weight in expected.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_steps_follow_the_formulas(bevatron, tmp_path, case):
    loss_error, errors = errors_of(bevatron, tmp_path, *CASES[case])
    assert loss_error < 1e-5
    assert max(errors.values()) < 1e-3, errors


def test_iterations_in_bf16_stay_near_them(bevatron, tmp_path):
    loss_error, errors = errors_of(bevatron, tmp_path, "--optimizer muon", {})
    assert loss_error < 1e-3
    assert 1e-3 < max(errors.values()) < 0.1, errors


@pytest.mark.parametrize(
    "layout", ["", "--nproc 4 --tensor-model-parallel-size 2 --use-megatron-fsdp"]
)
def test_a_resumed_run_has_the_same_bits(bevatron, tmp_path, layout):
    make_model("llama3").save_pretrained(tmp_path / "hf")
    start = ["--finetune --load", tmp_path / "hf"]
    train = ["train --optimizer muon --save-interval 100", RUN, layout, "--save"]
    bevatron(*train, tmp_path / "whole", *start)
    bevatron(*train, tmp_path / "parts", *start, "--exit-interval 2")
    bevatron(*train, tmp_path / "parts", "--load", tmp_path / "parts")
    whole, parts = (
        convert(bevatron, tmp_path / run, tmp_path / f"{run}-hf", "hf") / "model.safetensors"
        for run in ("whole", "parts")
    )
    assert whole.read_bytes() == parts.read_bytes()


@pytest.mark.parametrize("flag", ["--mla-down-proj-fusion", "--moe-single-grouped-weight"])
def test_flags_that_join_megatrons_matrices_are_refused_only_under_muon(bevatron, flag):
    plan = f"""plan --mock-data --tokenizer-type ByteTokenizer --num-layers 1 --hidden-size 32
    --num-attention-heads 4 --seq-length 16 --micro-batch-size 1 --lr 1e-2 --train-iters 1
    --multi-latent-attention --position-embedding-type rope --num-experts 4 --layouts 0 {flag}"""
    bevatron(plan)
    assert f"{flag} makes Megatron" in bevatron(plan, "--optimizer muon", status=2).stderr
