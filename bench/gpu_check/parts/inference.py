"""Evaluation and generation on the device against the CPU's, from the same weights."""

from collections.abc import Sequence
from functools import partial

from gpu_check.comparison import (
    FP32_LIMIT,
    TENSOR_ROUNDINGS,
    in_fp32,
    number_distance,
    rounding_limit,
    tensor_distance,
)
from gpu_check.errors import CheckError
from gpu_check.models import (
    BF16,
    DELTA_NET,
    FP32,
    GPT,
    LATENT,
    LLAMA,
    RETRO,
    TEXT,
    VISION,
    Model,
    write_text,
)
from gpu_check.tensors import read_safetensors
from gpu_check.trial import Check, Trial

# A mean over hundreds of tokens must be nearer than half of the last place of one bf16 number.
BF16_LOSS_LIMIT = 2**-9
VERSE = "Pack my box with five dozen liquor jugs, and then pack my box again. "

Rows = Sequence[Sequence[float]]


def save_model(model: Model, trial: Trial) -> None:
    trial.train(f"{model.prepare(trial)} --save model --save-interval 1000", on_cpu=True)


def require_losses(found: list[float], expected: list[float], precision: str) -> str:
    difference = number_distance(found, expected)
    limit = BF16_LOSS_LIMIT if precision == BF16 else FP32_LIMIT
    verdict = f"from the CPU's, losses differ by {difference:.1e} (limit {limit:.1e})"
    if difference > limit:
        raise CheckError(f"{verdict}\n{found} against {expected}")
    return verdict


def evaluates(model: Model, precision: str, trial: Trial) -> str:
    save_model(model, trial)
    command = f"eval --load model {TEXT} {precision}"
    found, expected = trial.ask(command), trial.ask(command, on_cpu=True)
    if found["tokens"] != expected["tokens"]:
        raise CheckError(f"{found['tokens']} tokens instead of {expected['tokens']}")
    return require_losses([found["loss"]], [expected["loss"]], precision)


def validates_while_training(trial: Trial) -> str:
    flags = GPT.plus(f"{BF16} --eval-interval 2 --eval-iters 1").prepare(trial)
    found, expected = trial.train(flags), trial.train(flags, on_cpu=True)
    return require_losses(found.series("valid_loss"), expected.series("valid_loss"), BF16)


def generate(trial: Trial, flags: str, *, on_cpu: bool) -> tuple[list[int], Rows]:
    """The greedy tokens, and the logits behind each."""
    command = f"generate --load model --temperature 0 --logits-file logits {flags}"
    tokens = trial.ask(command, on_cpu=on_cpu)["token_ids"]
    logits = read_safetensors(trial.folder / "logits")["logits"]
    width = len(logits) // len(tokens)
    return tokens, [logits[first : first + width] for first in range(0, len(logits), width)]


def logit_distance(found: Rows, expected: Rows) -> float:
    return max(tensor_distance(*rows) for rows in zip(found, expected, strict=True))


def generates(model: Model, flags: str, trial: Trial) -> str:
    save_model(model, trial)
    flags = f"--tokens 12 {flags}"
    tokens, logits = generate(trial, flags, on_cpu=False)
    expected_tokens, expected = generate(trial, flags, on_cpu=True)
    if tokens != expected_tokens:
        raise CheckError(f"the tokens are not the CPU's\n{tokens} against {expected_tokens}")
    if len(tokens) < 2:
        raise CheckError("the model stops at once, so the cache of keys goes unchecked")
    exact = generate(trial, in_fp32(flags), on_cpu=True)[1]
    limit = rounding_limit(TENSOR_ROUNDINGS, logit_distance(expected, exact))
    difference = logit_distance(logits, expected)
    verdict = (
        f"the CPU's {len(tokens)} tokens; logits differ by {difference:.1e} (limit {limit:.1e})"
    )
    if difference > limit:
        raise CheckError(verdict)
    return verdict


# It knows its text by heart, so that no rounding can change its choice of token.
RECITER = Model(
    f"{LLAMA.flags} --lr 3e-3 --train-iters 30",
    partial(write_text, text="\n\n".join([VERSE * 10] * 100)),
)
PROMPT = f"--prompt '{VERSE[:23]}'"

CHECKS = [
    Check("eval/bf16", partial(evaluates, LLAMA, BF16)),
    Check("eval/fp32", partial(evaluates, GPT, FP32)),
    Check("eval/while-training", validates_while_training),
    Check("generate/bf16", partial(generates, RECITER, f"{PROMPT} {BF16}")),
    Check("generate/fp32", partial(generates, GPT, PROMPT)),
    Check("generate/delta-net", partial(generates, DELTA_NET, PROMPT)),
    Check("generate/latent", partial(generates, LATENT, PROMPT)),
    Check("retro/generate", partial(generates, RETRO, f"{PROMPT} --retro-project-dir project")),
    Check("images/generate", partial(generates, VISION, f"{PROMPT} --image seen-files/1.png")),
]
