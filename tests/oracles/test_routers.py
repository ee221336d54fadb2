"""Routers and their balancing against Megatron's formulas, stated in float64 with autograd."""

import math
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import json_lines, read_native

LAYERS, EXPERTS, HIDDEN, STEPS, MICRO_BATCH, RATE = 2, 8, 12, 3, 2, 0.3
RUN = f"""--num-layers {LAYERS} --hidden-size {HIDDEN} --num-attention-heads 1 --ffn-hidden-size 10
--num-experts {EXPERTS} --normalization RMSNorm --position-embedding-type none --quick-geglu
--init-method-std 0.4 --hidden-dropout 0 --attention-dropout 0 --seq-length 19 --mock-data
--vocab-size 50 --micro-batch-size {MICRO_BATCH} --global-batch-size 6 --eval-iters 0
--optimizer sgd --sgd-momentum 0 --weight-decay 0 --clip-grad 0 --lr-decay-style constant"""
LOSSES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


@dataclass
class Case:
    topk: int = 2
    score: str = "softmax"
    pre_softmax: bool = False
    scale: float = 1
    groups: tuple = ()
    bias_rate: float = 0
    losses: dict = field(default_factory=dict)
    z_loss: float = 0
    sinkhorn: bool = False
    capacity: float = 0
    policy: str = "probs"
    on_input: bool = False
    shared: str = ""
    clamp: float = 0
    more: str = "--disable-bias-linear"

    def flags(self):
        types = ["sinkhorn"] if self.sinkhorn else list(self.losses)
        given = {
            "router-topk": self.topk,
            "router-score-function": self.score != "softmax" and self.score,
            "router-pre-softmax": self.pre_softmax,
            "router-topk-scaling-factor": self.scale,
            "router-num-groups": self.groups and self.groups[0],
            "router-group-topk": self.groups and self.groups[1],
            "router-enable-expert-bias": self.bias_rate > 0,
            "router-bias-update-rate": self.bias_rate,
            "router-load-balancing-type": " ".join(types),
            "aux-loss-coeff": " ".join(map(str, self.losses.values())),
            "z-loss-coeff": self.z_loss,
            "expert-capacity-factor": self.capacity,
            "token-drop-policy": self.capacity and self.policy,
            "apply-probs-on-input": self.on_input,
            "shared-expert-intermediate-size": self.shared and 6,
            "shared-expert-gate": self.shared == "gated",
        }
        words = [f"--moe-{k} {'' if v is True else v}" for k, v in given.items() if v]
        if self.clamp:
            words.append(f"--activation-func-clamp-value {self.clamp} --glu-linear-offset 1")
        return " ".join([*words, self.more])


CASES = {
    "softmax": Case(losses=dict(aux_loss=0.5), z_loss=0.1),
    "biases-clamp": Case(3, losses=dict(seq_aux_loss=0.5), clamp=0.7, shared="gated", more=""),
    "pre-softmax-groups": Case(4, pre_softmax=True, scale=2, groups=(4, 2), shared="plain"),
    "softmax-groups": Case(2, groups=(2, 1), losses=dict(aux_loss=0.5)),
    "deepseek": Case(4, "sigmoid", False, 2.5, (2, 1), 0.05, dict(seq_aux_loss=0.3), 0.05),
    "three-losses": Case(2, "sqrtsoftplus", bias_rate=0.05, losses=dict.fromkeys(LOSSES, 0.4)),
    "drop-light": Case(2, "sigmoid", bias_rate=0.05, losses=dict(aux_loss=0.5), capacity=0.8),
    "drop-late": Case(losses=dict(global_aux_loss=0.5), capacity=1, policy="position"),
    "on-input": Case(1, "sigmoid", on_input=True, more=""),
    "sinkhorn-1": Case(1, sinkhorn=True),
    "sinkhorn-2": Case(2, sinkhorn=True, capacity=0.9, z_loss=0.1),
    "per-token": Case(losses=dict(aux_loss=0.5), more="--calculate-per-token-loss"),
}


def sinkhorn(logits):
    cost, columns, change = logits.exp(), torch.ones(EXPERTS).double(), 1
    while change > 1e-4:
        rows = 1 / (len(cost) * (cost @ columns + 1e-8))
        before, columns = columns, 1 / (EXPERTS * (rows @ cost + 1e-8))
        change = (before - columns).abs().mean()
    return rows[:, None] * cost * columns


def best(values, count):
    """A mask of each row's largest."""
    return torch.zeros_like(values).scatter(-1, values.topk(count).indices, 1)


class Statement:
    """The model, with every expert run on every token."""

    def __init__(self, case, tensors):
        self.case = case
        self.w = {name: tensor.double() for name, tensor in tensors.items()}
        self.w.pop("expert_shares")
        self.trained = [v.requires_grad_() for k, v in self.w.items() if "expert_bias" not in k]
        self.earlier = torch.ones(LAYERS, EXPERTS).double()

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x):
        return F.rms_norm(x, [HIDDEN], self.w[f"{name}.weight"], 1e-5)

    def mlp(self, name, x):
        gate, up = self.linear(f"{name}.gate", x), self.linear(f"{name}.up", x)
        if bound := self.case.clamp:
            gate, up = gate.clamp(max=bound), up.clamp(-bound, bound) + 1
        return self.linear(f"{name}.down", gate * torch.sigmoid(1.702 * gate) * up)

    def weigh(self, name, logits, scores):
        case, k = self.case, self.case.topk
        if case.sinkhorn:
            chosen = best(sinkhorn(logits.detach()), k)
            return chosen, chosen * (logits.sigmoid() if k == 1 else scores)
        after = case.score == "softmax" and not case.pre_softmax
        ranked = (logits if after else scores).detach() + self.w.get(f"{name}.expert_bias", 0)
        if case.groups:
            count, eligible = case.groups
            sums = ranked.view(len(ranked), count, -1).topk(k // eligible).values.sum(-1)
            allowed = best(sums, eligible).repeat_interleave(EXPERTS // count, 1)
            ranked = ranked.masked_fill(allowed == 0, -math.inf)
        chosen = best(ranked, k)
        weights = chosen * scores
        if after or (case.score != "softmax" and k > 1):
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen, weights * case.scale

    def route(self, layer, x):
        case, name = self.case, f"layers.{layer}.mlp.router"
        logits = self.linear(name, x)
        functions = dict(softmax=logits.softmax(1), sigmoid=logits.sigmoid())
        scores = functions.get(case.score, F.softplus(logits).sqrt())
        chosen, weights = self.weigh(name, logits, scores)
        if case.capacity:
            room = math.ceil(case.capacity * case.topk * len(x) / EXPERTS)
            early = chosen * torch.arange(len(x), 0, -1)[:, None]
            chosen = chosen * best((weights if case.policy == "probs" else early).T, room).T
        p = scores / scores.sum(1, keepdim=True)
        plain = best(p.detach(), case.topk)
        self.kept[layer] += chosen.sum(0)
        self.plain[layer] += plain.sum(0)

        def balance(counts, probabilities):
            return EXPERTS * counts / counts.sum() @ probabilities.mean(0)

        rows = zip(plain.chunk(MICRO_BATCH), p.chunk(MICRO_BATCH), strict=True)
        self.terms["aux_loss"].append(balance(plain.sum(0), p))
        self.terms["seq_aux_loss"].append(sum(balance(n.sum(0), q) for n, q in rows) / MICRO_BATCH)
        self.terms["global_aux_loss"].append(balance(self.earlier[layer], p))
        self.terms["z_loss"].append(logits.logsumexp(1).square().mean())
        return chosen, chosen * weights

    def mixture(self, layer, x):
        name = f"layers.{layer}.mlp"
        chosen, weights = self.route(layer, x)
        y = 0
        for e in range(EXPERTS):
            weight, expert = weights[:, e, None], f"{name}.experts.{e}"
            if self.case.on_input:
                y = y + chosen[:, e, None] * self.mlp(expert, weight * x)
            else:
                y = y + weight * self.mlp(expert, x)
        if self.case.shared:
            gated = self.case.shared == "gated"
            gate = self.linear(f"{name}.shared_gate", x).sigmoid() if gated else 1
            y = y + gate * self.mlp(f"{name}.shared", x)
        return y

    def loss(self, tokens, labels):
        x = self.w["embedding.words.weight"][tokens]
        for layer in range(LAYERS):
            name = f"layers.{layer}.attention"
            normed = self.norm(f"{name}_norm", x)
            heads = [self.linear(f"{name}.{part}", normed) for part in ("query", "key", "value")]
            x = x + self.linear(
                f"{name}.output", F.scaled_dot_product_attention(*heads, is_causal=True)
            )
            normed = self.norm(f"layers.{layer}.mlp_norm", x).flatten(0, 1)
            x = x + self.mixture(layer, normed).view_as(x)
        logits = self.linear("embedding.words", self.norm("final_norm", x))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def step(self, batch):
        """Returns what the metrics file should hold."""
        self.terms = {name: [] for name in [*LOSSES, "z_loss"]}
        self.kept, self.plain = torch.zeros(2, LAYERS, EXPERTS).double()
        parts = [torch.tensor(batch[key]).split(MICRO_BATCH) for key in ("tokens", "labels")]
        loss = torch.stack([self.loss(*part) for part in zip(*parts, strict=True)]).mean()
        coefficients = self.case.losses | dict(z_loss=self.case.z_loss)
        means = {
            name: torch.stack(self.terms[name]).mean() for name, c in coefficients.items() if c
        }
        objective = loss + sum(LAYERS * coefficients[name] * mean for name, mean in means.items())
        gradients = torch.autograd.grad(objective, self.trained)
        with torch.no_grad():
            for weight, gradient in zip(self.trained, gradients, strict=True):
                weight -= RATE * gradient
        for layer, counts in enumerate(self.kept if self.case.bias_rate else []):
            bias = self.w[f"layers.{layer}.mlp.router.expert_bias"]
            bias += self.case.bias_rate * (counts.mean() - counts).sign()
        self.earlier = self.plain
        return {LOSSES.get(name, name): mean.item() for name, mean in means.items()} | dict(
            loss=loss.item(),
            grad_norm=torch.cat([each.flatten() for each in gradients]).norm().item(),
            dropped_tokens=(self.plain - self.kept).sum().item(),
        )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_three_steps_follow_the_formulas(bevatron, tmp_path, case):
    start, end, metrics = tmp_path / "start", tmp_path / "end", tmp_path / "metrics"
    flags = [RUN, case.flags(), f"--lr {RATE} --train-iters {STEPS} --save-interval {STEPS}"]
    still = "--lr 0 --train-iters 1" + " --moe-router-bias-update-rate 0" * (case.bias_rate > 0)
    bevatron("train", *flags, still, "--no-save-optim --save", start)
    bevatron("train", *flags, "--no-save-optim --save", end, "--metrics-file", metrics)

    model = Statement(case, read_native(start)[1])
    before = {name: value.detach().clone() for name, value in model.w.items()}
    batches = json_lines(bevatron("batches --json", *flags).stdout)
    for batch, ours in zip(batches, json_lines(metrics.read_text()), strict=True):
        expected = model.step(batch)
        assert {name: ours[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert ours["tokens_per_expert"] == model.kept.tolist()
        assert (ours["dropped_tokens"] > 0) == (case.capacity > 0)
    trained = read_native(end)[1]
    for name, expected in model.w.items():
        change = (before[name] - expected).abs().max()
        error = (trained[name].view_as(expected) - expected).abs().max()
        assert error < 1e-4 * change + 1e-6, name
