"""Latent attention and multi-token prediction, against megatron-core and against their formulas."""

import importlib
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import json_lines, read_native
from test_transformers import greedy
from torch.utils.flop_counter import FlopCounterMode

END_OF_DOCUMENT = 256
SIZES = """--num-layers 2 --hidden-size 24 --ffn-hidden-size 40 --num-attention-heads 4
--max-position-embeddings 600 --no-bias-gelu-fusion --init-method-std 0.2
--multi-latent-attention --kv-lora-rank 10 --qk-head-dim 6 --qk-pos-emb-head-dim 8"""
DEEPSEEK = """--q-lora-rank 12 --qk-layernorm --normalization RMSNorm --disable-bias-linear
--position-embedding-type rope --untie-embeddings-and-output-weights
--rotary-scaling-factor 40 --mscale 1.3 --mscale-all-dim 0.7"""
RUN = """--tokenizer-type ByteTokenizer --split 1 --seq-length 33 --micro-batch-size 2
--lr-decay-style constant --clip-grad 0 --weight-decay 0 --eval-iters 0 --save-interval 9
--hidden-dropout 0 --attention-dropout 0"""
PACKED = "--reset-attention-mask --reset-position-ids --eod-mask-loss"


@pytest.fixture(scope="module")
def data(bevatron, tmp_path_factory):
    """Among the documents are some that are shorter than the modules look ahead."""
    folder = tmp_path_factory.mktemp("documents")
    draw = torch.Generator().manual_seed(0)
    with open(folder / "text.jsonl", "w") as file:
        for length in [1, 2, 3, 9, 20, 41] * 20:
            letters = torch.randint(ord("!"), ord("~"), [length], generator=draw)
            print(json.dumps(dict(text=bytes(letters.tolist()).decode())), file=file)
    flags = "--tokenizer-type ByteTokenizer --append-eod --output-prefix"
    bevatron("preprocess --input", folder / "text.jsonl", flags, folder / "set")
    return folder / "set_text_document"


def weights_in(folder):
    tensors = read_native(folder)[1]
    return {name: value.squeeze(-1) for name, value in tensors.items()}


def trained_model(bevatron, folder, flags):
    """Two large steps take the gains and biases away from where they start."""
    steps = "--train-iters 2 --lr 0.05 --no-save-optim --mock-data"
    bevatron("train", SIZES, flags, RUN, steps, "--save", folder)
    return weights_in(folder)


def one_step(bevatron, tmp_path, data, flags):
    """The batch, losses and gradients of a step from the weights in tmp_path / "start"."""
    flags = [RUN, flags, "--train-iters 1 --optimizer sgd --lr 1 --seed 7 --data-path", data]
    files = ["--load", tmp_path / "start", "--save", tmp_path / "end"]
    bevatron("train --finetune --no-save-optim", *flags, *files, "--metrics-file", tmp_path / "log")
    (batch,) = json_lines(bevatron("batches --json", *flags).stdout)
    (line,) = json_lines((tmp_path / "log").read_text())
    before, after = weights_in(tmp_path / "start"), weights_in(tmp_path / "end")
    losses = [line["loss"], *(line[key] for key in sorted(line) if key.startswith("mtp_"))]
    return batch, losses, {name: before[name].double() - after[name].double() for name in before}


def assert_same_gradients(ours, expected, weights):
    assert sorted(ours) == sorted(expected)
    for name, gradient in expected.items():
        rounding = 2**-23 * weights[name].abs().max()  # Of the weight in which the gradient shows.
        assert (ours[name] - gradient).abs().max() < 2e-5 * gradient.abs().max() + rounding, name


def in_megatron(*arguments):
    torch.compile = torch.jit.script = lambda function: function  # The import applies these.
    return importlib.import_module("megatron_core_latent").losses_and_gradients(*arguments)


@pytest.fixture(scope="module")
def megatron():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *arguments: pool.submit(in_megatron, *arguments).result()


MEGATRON_SIZES = dict(
    num_layers=2,
    hidden_size=24,
    ffn_hidden_size=40,
    num_attention_heads=4,
    kv_lora_rank=10,
    qk_head_dim=6,
    qk_pos_emb_head_dim=8,
)
MEGATRON_DEEPSEEK = dict(
    q_lora_rank=12,
    qk_layernorm=True,
    normalization="RMSNorm",
    add_bias_linear=False,
    rotary_scaling_factor=40,
    mscale=1.3,
    mscale_all_dim=0.7,
)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (
            f"{DEEPSEEK} --v-head-dim 5 --mtp-num-layers 2 --mtp-loss-scaling-factor 0.6",
            MEGATRON_DEEPSEEK | dict(v_head_dim=5, mtp_num_layers=2, mtp_loss_scaling_factor=0.6),
        ),
        (
            f"{DEEPSEEK} --v-head-dim 14 --rope-type rope --rotary-percent 0.5",
            MEGATRON_DEEPSEEK | dict(v_head_dim=14, rope_type="rope", rotary_percent=0.5),
        ),
        (
            "--v-head-dim 17",  # With learned positions, biases and tied embeddings.
            dict(v_head_dim=17, q_lora_rank=None, rotary_scaling_factor=1),
        ),
    ],
    ids=["deepseek", "plain-rope", "defaults"],
)
def test_losses_and_gradients_are_megatrons(bevatron, megatron, tmp_path, data, flags, settings):
    weights = trained_model(bevatron, tmp_path / "start", flags)
    batch, losses, gradients = one_step(bevatron, tmp_path, data, "")
    settings = MEGATRON_SIZES | dict(normalization="LayerNorm") | settings
    their_losses, theirs = megatron(settings, weights, batch)
    assert losses == pytest.approx(their_losses, rel=1e-5)
    assert_same_gradients(gradients, {k: torch.tensor(v) for k, v in theirs.items()}, weights)


@dataclass
class Formulas:
    """The model of SIZES and DEEPSEEK in float64, for one document at a time."""

    weights: dict
    window: int = 600
    soft_cap: float = 0
    repeated: bool = False
    detached: bool = False

    def linear(self, name, x):
        return x @ self.weights[name + ".weight"].T

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weights[name + ".weight"], 1e-5)

    @staticmethod
    def amplitude(weight):
        return 1 + 0.1 * weight * math.log(40)

    def turned(self, x):
        pair = torch.arange(4).double()
        fast, slow = (
            8 * math.log(4096 / (2 * math.pi * beta)) / (2 * math.log(1e4)) for beta in (32, 1)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), 7)
        ramp = ((pair - low) / (high - low)).clamp(0, 1)
        angles = torch.arange(len(x))[:, None, None] * 1e4 ** (-pair / 4) * (1 - ramp + ramp / 40)
        turn = torch.exp(1j * angles) * self.amplitude(1.3) / self.amplitude(0.7)
        return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turn).flatten(-2)

    def attention(self, name, x):
        low = self.norm(name + "query_norm", self.linear(name + "query_down", x))
        queries = self.linear(name + "query_up", low).unflatten(-1, (4, 14))
        latent, shared = self.linear(name + "key_value_down", x).split([10, 8], -1)
        latent = self.norm(name + "key_value_norm", latent)
        both = self.linear(name + "key_value_up", latent).unflatten(-1, (4, -1))
        scores = torch.einsum("qhc,khc->hqk", queries[..., :6], both[..., :6])
        scores += torch.einsum(
            "qhc,kc->hqk", self.turned(queries[..., 6:]), self.turned(shared[:, None])[:, 0]
        )
        scores = scores * self.amplitude(0.7) ** 2 / math.sqrt(14)
        if self.soft_cap:
            scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        age = torch.arange(len(x))[:, None] - torch.arange(len(x))
        shares = scores.masked_fill((age < 0) | (age >= self.window), -math.inf).softmax(-1)
        heads = torch.einsum("hqk,khc->qhc", shares, both[..., 6:])
        return self.linear(name + "output", heads.flatten(1))

    def layer(self, name, x):
        x = x + self.attention(name + "attention.", self.norm(name + "attention_norm", x))
        inner = F.gelu(self.linear(name + "mlp.up", self.norm(name + "mlp_norm", x)))
        return x + self.linear(name + "mlp.down", inner)

    def logits(self, tokens, depths=0):
        """For the next token, and then for each depth at the places where it has an input."""
        words, output = self.weights["embedding.words.weight"], self.weights["output.weight"]
        states = self.norm(
            "final_norm", self.layer("layers.1.", self.layer("layers.0.", words[tokens]))
        )
        yield states @ output.T
        if self.detached:
            words, output, states = words.detach(), output.detach(), states.detach()
        for depth in range(1, min(depths + 1, len(tokens))):
            name = f"look_ahead.{0 if self.repeated else depth - 1}."
            ahead = self.norm(name + "embedding_norm", words[tokens[depth:]])
            joined = torch.cat([ahead, self.norm(name + "state_norm", states[:-1])], -1)
            states = self.layer(name + "layer.", self.linear(name + "projection", joined))
            states = self.norm(name + "final_norm", states)
            yield states @ output.T

    def sums(self, rows, depths):
        """[2, 1 + depths]: the sums of the losses of PACKED rows, and their counts."""
        totals = torch.zeros(2, 1 + depths).double()
        for row, row_labels in rows:
            ends = [at + 1 for at, token in enumerate(row[:-1]) if token == END_OF_DOCUMENT]
            documents = (torch.tensor(each).tensor_split(ends) for each in (row, row_labels))
            for tokens, labels in zip(*documents, strict=True):
                for depth, logits in enumerate(self.logits(tokens, depths)):
                    trained = tokens[depth:] != END_OF_DOCUMENT
                    losses = F.cross_entropy(logits, labels[depth:], reduction="none")
                    totals[:, depth] += torch.stack([losses[trained].sum(), trained.sum()])
        return totals


@pytest.mark.parametrize(
    "variant",
    ["", "--calculate-per-token-loss", "--mtp-use-repeated-layer", "--mtp-detach-heads"],
)
def test_each_depth_is_averaged_over_its_own_tokens(bevatron, tmp_path, data, variant):
    flags = f"{DEEPSEEK} --v-head-dim 5 --mtp-num-layers 3 --mtp-loss-scaling-factor 0.9 {variant}"
    weights = trained_model(bevatron, tmp_path / "start", flags)
    step = f"{PACKED} --global-batch-size 6 {variant}"
    batch, losses, gradients = one_step(bevatron, tmp_path, data, step)

    exact = {name: value.double().requires_grad_() for name, value in weights.items()}
    model = Formulas(exact, repeated="repeated" in variant, detached="detach" in variant)
    rows = list(zip(batch["tokens"], batch["labels"], strict=True))
    sums, counts = torch.stack([model.sums(rows[at : at + 2], 3) for at in (0, 2, 4)], 1)
    by_token = sums.sum(0) / counts.sum(0)
    means = by_token if "per-token" in variant else (sums / counts).mean(0)
    (means[0] + 0.9 * means[1:].mean()).backward()
    assert losses == pytest.approx(by_token.tolist(), rel=1e-5)
    assert_same_gradients(gradients, {name: each.grad for name, each in exact.items()}, weights)


@pytest.mark.parametrize(
    ("length", "flags", "options"),
    [
        (1, "--v-head-dim 5 --mtp-num-layers 1", {}),
        (540, "--v-head-dim 17", {}),
        (
            9,
            "--v-head-dim 6 --window-size 11,0 --attn-logit-softcapping 2",
            dict(window=12, soft_cap=2),
        ),
    ],
)
def test_the_cache_of_latents_gives_the_logits_of_the_whole_text(
    bevatron, tmp_path, length, flags, options
):
    weights = trained_model(bevatron, tmp_path / "run", f"{DEEPSEEK} {flags}")
    prompt = ("latent" * 90)[:length]
    ours, logits = greedy(bevatron, tmp_path / "run", prompt, 20, tmp_path / "logits")
    tokens = torch.tensor([*prompt.encode(), *ours["token_ids"][:-1]])
    model = Formulas({name: value.double() for name, value in weights.items()}, **options)
    assert len(logits) == 20
    assert (logits - next(model.logits(tokens))[-20:]).abs().max() < 1e-4


def test_the_planned_flops_are_those_that_pytorch_counts(bevatron, tmp_path):
    weights = trained_model(bevatron, tmp_path / "run", f"{DEEPSEEK} --v-head-dim 5")
    model = Formulas({name: value.double() for name, value in weights.items()})

    def planned(depths):
        flags = f"--json --device h100 --layouts 0 --micro-batch-size 1 --mtp-num-layers {depths}"
        plan = bevatron("plan --finetune --seq-length 33", flags, "--load", tmp_path / "run")
        return json.loads(plan.stdout)["flops_per_step"]

    with FlopCounterMode(display=False) as decoder:
        next(model.logits(torch.arange(33)))
    with FlopCounterMode(display=False) as layer:
        model.layer("layers.0.", torch.ones(33, 24).double())
    assert planned(0) == 3 * decoder.get_total_flops()
    module = layer.get_total_flops() + 2 * 33 * 24 * (2 * 24 + 257)
    assert planned(2) - planned(0) == 2 * 3 * module
