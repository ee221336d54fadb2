"""The recipes of fp8 against their formulas, with PyTorch's own 8-bit types."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import convert, json_lines, read_native
from safetensors.torch import load_file, save_file

HIDDEN, HEADS, EXPERTS = 160, 4, 3
MODEL = f"""--hidden-size {HIDDEN} --num-attention-heads {HEADS} --ffn-hidden-size 136 --swiglu
--normalization RMSNorm --position-embedding-type rope --disable-bias-linear --init-method-std 0.08
--untie-embeddings-and-output-weights --max-position-embeddings 72"""
RUN = """--tokenizer-type NullTokenizer --vocab-size 63 --mock-data --seq-length 72
--micro-batch-size 2 --train-iters 1 --lr 1e-30 --clip-grad 0 --eval-iters 0 --save-interval 1
--hidden-dropout 0 --attention-dropout 0"""
MODELS = {
    "dense": "--num-layers 1",
    "experts": f"--num-layers 1 --num-experts {EXPERTS} --moe-router-topk 2",
    "deep": "--num-layers 3",
}
# With powers of two as scales, only values that underflow tell one block from another. So some of
# the norms' gains are made tiny, and the weights that read them as much larger.
SHRUNK = 2.0 ** -torch.tensor([0] * 32 + [15] * 32 + [0] * 64 + [20] * 32)
READERS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", ".w1.", ".w3.", ".gate.")


@dataclass
class Recipe:
    name: str
    gradients: torch.dtype = torch.float8_e5m2
    weight_gradient: bool = True
    of_expert: bool = False

    def rounded(self, x, role, summed_dim):
        dtype = self.gradients if role == "gradient" else torch.float8_e4m3fn
        limit = torch.finfo(dtype).max
        block = list(x.shape)
        if self.name in ("blockwise", "mxfp8"):
            run = 32 if self.name == "mxfp8" else 128
            block = [run, run] if (self.name, role) == ("blockwise", "weight") else [1, 1]
            block[summed_dim] = run
        largest = F.max_pool2d(x.abs()[None], block, ceil_mode=True)[0]
        scale = torch.where(largest > 0, limit / largest, 1)
        if self.name in ("blockwise", "mxfp8") or self.of_expert:
            scale = 2 ** scale.double().log2().floor().float()
        elif self.name == "delayed":
            scale = torch.ones_like(scale)  # Nothing has been measured yet.
        scale = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        scale = scale[: len(x), : x.shape[1]]
        return (x * scale).clamp(-limit, limit).to(dtype).float() / scale


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, recipe):
        context.save_for_backward(x, weight)
        context.recipe = recipe
        return recipe.rounded(x, "input", 1) @ recipe.rounded(weight, "weight", 1).T

    @staticmethod
    def backward(context, grad):
        (x, weight), rounded = context.saved_tensors, context.recipe.rounded
        x_grad = rounded(grad, "gradient", 1) @ rounded(weight, "weight", 0)
        if context.recipe.weight_gradient:
            grad, x = rounded(grad, "gradient", 0), rounded(x, "input", 0)
        return x_grad, grad.T @ x, None


@dataclass
class Formulas:
    weights: dict
    recipes: list  # For each layer; None for one without fp8.

    def linear(self, recipe, x, prefix, *names):
        weight = torch.cat([self.weights[f"{prefix}{name}.weight"] for name in names])
        return (Product.apply(x, weight, recipe) if recipe else x @ weight.T).chunk(len(names), -1)

    def norm(self, name, x):
        return F.rms_norm(x, [HIDDEN], self.weights[name + ".weight"], 1e-5)

    def attention(self, recipe, x, prefix):
        parts = self.linear(recipe, x, prefix, "query", "key", "value")
        query, key, value = (part.reshape(2, 72, HEADS, -1).transpose(1, 2) for part in parts)
        angles = torch.arange(72.0).double()[:, None] * 1e4 ** (-torch.arange(20).double() / 20)

        def turned(heads):
            pairs = torch.complex(*heads.double().chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat([pairs.real, pairs.imag], -1).float()

        heads = F.scaled_dot_product_attention(turned(query), turned(key), value, is_causal=True)
        return self.linear(recipe, heads.transpose(1, 2).reshape(x.shape), prefix, "output")[0]

    def mlp(self, recipe, x, prefix, share=1):
        gate, up = self.linear(recipe, x, prefix, "gate", "up")
        return self.linear(recipe, F.silu(gate) * up * share, prefix, "down")[0]

    def feed_forward(self, recipe, x, prefix):
        if prefix + "router.weight" not in self.weights:
            return self.mlp(recipe, x, prefix)
        logits, choices = self.linear(None, x, prefix, "router")[0].topk(2)
        recipe, total = recipe and replace(recipe, of_expert=True), torch.zeros_like(x)
        for expert in range(EXPERTS):
            tokens, places = torch.where(choices == expert)
            share = logits.softmax(-1)[tokens, places, None]
            output = self.mlp(recipe, x[tokens], f"{prefix}experts.{expert}.", share)
            total = total.index_add(0, tokens, output)
        return total

    def loss_and_gradients(self, batch):
        x = self.weights["embedding.words.weight"][torch.tensor(batch["tokens"]).flatten()]
        for layer, recipe in enumerate(self.recipes):
            for name, branch in (("attention", self.attention), ("mlp", self.feed_forward)):
                prefix = f"layers.{layer}.{name}"
                x = x + branch(recipe, self.norm(prefix + "_norm", x), prefix + ".")
        logits = self.norm("final_norm", x) @ self.weights["output.weight"].T
        loss = F.cross_entropy(logits, torch.tensor(batch["labels"]).flatten())
        gradients = torch.autograd.grad(loss, list(self.weights.values()))
        return loss.item(), dict(zip(self.weights, gradients, strict=True))


@pytest.fixture(scope="module")
def start(bevatron, tmp_path_factory):
    """Gives the folder of one of MODELS."""
    root = tmp_path_factory.mktemp("fp8")

    def make(model):
        if not (folder := root / model).exists():
            bevatron("train", MODEL, MODELS[model], RUN, "--save", root / f"{model}.native")
            file = convert(bevatron, root / f"{model}.native", folder, "hf") / "model.safetensors"
            tensors = load_file(file)
            for name, tensor in tensors.items():
                if name.endswith("layernorm.weight"):
                    tensors[name] = tensor * SHRUNK
                elif any(reader in name for reader in READERS):
                    tensors[name] = tensor / SHRUNK
            save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
        return folder

    return make


def largest_error(ours, expected):
    """Of any tensor, with each input channel of a matrix on its own scale."""

    def error(name):
        unit = expected[name].norm(dim=0) + 1e-30 if expected[name].dim() == 2 else 1
        return float(((ours[name] - expected[name]) / unit).norm() / (expected[name] / unit).norm())

    return max(map(error, expected))


E4M3 = torch.float8_e4m3fn
HYBRID = "--fp8-format hybrid --fp8-recipe"
NAMES = ["delayed", "tensorwise", "blockwise", "mxfp8"]
ENDS = "--first-last-layers-bf16"


@pytest.mark.parametrize(
    ("model", "flags", "recipes"),
    [
        *((model, f"{HYBRID} {n}", [Recipe(n)]) for model in ("dense", "experts") for n in NAMES),
        ("dense", "--fp8-format e4m3 --fp8-recipe tensorwise", [Recipe("tensorwise", E4M3)]),
        ("experts", "--fp8-format e4m3 --fp8-recipe blockwise", [Recipe("blockwise", E4M3)]),
        ("experts", f"{HYBRID} mxfp8 --no-fp8-wgrad", [Recipe("mxfp8", weight_gradient=False)]),
        ("deep", f"{HYBRID} mxfp8 {ENDS}", [None, Recipe("mxfp8"), None]),
        (
            "deep",
            f"{HYBRID} mxfp8 {ENDS} --num-layers-at-start-in-bf16 0 --num-layers-at-end-in-bf16 2",
            [Recipe("mxfp8"), None, None],
        ),
    ],
)
def test_a_step_follows_its_recipe_and_no_other(bevatron, start, tmp_path, model, flags, recipes):
    # Sums in another order now and then move a value to its other 8-bit neighbour, and in about
    # one batch of ten that spreads to a hundredth of a gradient. A wrong formula shows in all.
    for seed in (1234, 1, 2):
        run = [RUN, "--finetune --load", start(model), "--seed", seed]
        end, log = tmp_path / f"end{seed}", tmp_path / f"log{seed}"
        (batch,) = json_lines(bevatron("batches --json", *run).stdout)
        bevatron("train", *run, flags, "--save", end, "--metrics-file", log)
        (line,) = json_lines(log.read_text())
        tensors = {name: value.squeeze(-1) for name, value in read_native(end)[1].items()}
        means = {name: value for name, value in tensors.items() if "adam_mean." in name}
        ours = {name.removeprefix("adam_mean."): 10 * mean for name, mean in means.items()}
        weights = {name: tensors[name].requires_grad_() for name in ours}
        loss, gradients = Formulas(weights, recipes).loss_and_gradients(batch)
        error = largest_error(ours, gradients)
        assert error < 0.05 and math.isclose(line["loss"], loss, rel_tol=1e-3)
        if error < 0.005:
            break
    assert error < 0.005
    assert math.isclose(line["loss"], loss, rel_tol=1e-4)

    (own,) = filter(None, recipes)
    others = [None, *(replace(own, name=name) for name in NAMES if name != own.name)]
    for other in others:
        wrong = Formulas(weights, [recipe and other for recipe in recipes])
        assert largest_error(ours, wrong.loss_and_gradients(batch)[1]) > 0.03, other


def test_a_resumed_run_keeps_the_histories_that_it_finds_on_any_layout(bevatron, tmp_path):
    run = """train --mock-data --tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 32
    --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2
    --lr 1e-2 --train-iters 3 --eval-iters 0 --threads 1 --bf16 --fp8-format hybrid"""
    wide = "--first-last-layers-bf16 --num-layers-at-end-in-bf16 0 --exit-interval 2"
    bevatron(run, wide, "--save-interval 2 --save", tmp_path / "run")

    def resumed(name, *flags):
        file = tmp_path / f"{name}.jsonl"
        result = bevatron(run, *flags, "--load", tmp_path / "run", "--metrics-file", file)
        assert "no fp8 history" in result.stderr
        return next(record["loss"] for record in json_lines(file.read_text()) if "loss" in record)

    alone = resumed("alone")
    assert alone == resumed("stages", "--nproc 2 --pipeline-model-parallel-size 2")
    assert alone != resumed("afresh", "--fp8-amax-history-len 2")
