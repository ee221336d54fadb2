"""Training on real text in bf16, until the model has learnt what no table of letters holds."""

import math
from collections import Counter
from statistics import mean

from gpu_check.errors import CheckError
from gpu_check.models import BF16, LLAMA_PARTS, TEXT, write_text
from gpu_check.trial import Check, Trial

MOST_CHARACTERS = 2_000_000
MODEL = (
    f"{TEXT} --tokenizer-type ByteTokenizer {LLAMA_PARTS} {BF16} --max-position-embeddings 128 "
    "--hidden-dropout 0 --attention-dropout 0 --min-lr 5e-5 --lr-decay-style cosine "
    "--lr-warmup-fraction 0.05 --adam-beta2 0.99 --weight-decay 0.1 --save model "
    "--save-interval 10000"
)
FULL = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 "
    "--micro-batch-size 32 --train-iters 1000 --lr 2e-3"
)
REHEARSAL = (
    "--num-layers 1 --hidden-size 32 --num-attention-heads 1 --seq-length 32 "
    "--micro-batch-size 8 --train-iters 80 --lr 1e-2"
)


def entropy(text: bytes, context: int) -> float:
    """The least loss, in nats a byte, of any model that sees only `context` bytes."""
    runs = Counter(text[end - context - 1 : end] for end in range(context + 1, len(text) + 1))
    starts: Counter[bytes] = Counter()
    for run, count in runs.items():
        starts[run[:-1]] += count
    nats = sum(count * math.log(starts[run[:-1]] / count) for run, count in runs.items())
    return nats / runs.total()


def learns(trial: Trial) -> str:
    with trial.machine.text.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MOST_CHARACTERS)
    write_text(trial, text)
    rehearsal = trial.machine.rehearsal
    losses = trial.train(f"{MODEL} {REHEARSAL if rehearsal else FULL}").series("loss")
    # The CPU is the judge, so that a device which lets a token see its successor gains nothing.
    held_out = trial.ask(f"eval --load model {TEXT}", on_cpu=True)["loss"]
    # Only attention can beat pairs of bytes. A rehearsal is too short for that.
    bar, rival = (0, "single bytes") if rehearsal else (1, "pairs of bytes")
    limit = entropy(text.encode(), context=bar)
    verdict = (
        f"the loss goes from {losses[0]:.2f} to {mean(losses[-10:]):.2f} in {len(losses):,} steps; "
        f"on held-out text it is {held_out:.2f}, and {rival} allow {limit:.2f}"
    )
    trial.note(verdict)
    sampling = f"--tokens {20 if rehearsal else 240} --temperature 0.6 --top-p 0.9"
    sample = trial.ask(f"generate --load model {BF16} --prompt 'The ' {sampling}")["text"]
    trial.note(f"\nThe {sample}")
    if not held_out < limit:
        raise CheckError(verdict)
    return verdict


CHECKS = [Check("text", learns, seconds=180)]
