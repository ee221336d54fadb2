"""Resuming and recomputing, which must change nothing."""

from functools import partial

from gpu_check.comparison import Outcome, Reference, require_same_bits
from gpu_check.models import BF16, BOTH_DROPOUTS, FP8, GPT, LLAMA, Model, steps
from gpu_check.tensors import read_mean_gradients
from gpu_check.trial import Check, Training, Trial

# Without the flag, cuDNN's backward pass varies in its last bits. Its dropout repeats either way.
REPEATABLE = f"--deterministic-mode {BOTH_DROPOUTS}"


def resumes_to_the_bit(model: Model, trial: Trial) -> str:
    flags = f"{model.prepare(trial)} {REPEATABLE}"
    saved = steps(trial) // 3
    whole = trial.train(f"{flags} --save run --save-interval {saved} --async-save")
    resumed = trial.train(f"{flags} --load run/iter_{saved:07}")
    require_same_bits(resumed, Training("", whole.records[saved:]), "the resumed run")
    return f"the {len(resumed.records)} steps after a checkpoint repeat to the bit, with dropout"


def resumes_on_the_cpu_and_back(trial: Trial) -> str:
    flags = LLAMA.plus(BF16).prepare(trial)
    third = steps(trial) // 3
    saving = f"{flags} --save run --save-interval {third} --exit-interval {third}"
    resuming = f"{saving} --load run"
    legs = [trial.train(saving), trial.train(resuming, on_cpu=True), trial.train(resuming)]
    joined = Training("", [record for leg in legs for record in leg.records])
    outcome = Outcome(joined, read_mean_gradients(trial.folder / "run"))
    return Reference.train(trial, flags).require_close(outcome)


def recomputes_to_the_bit(trial: Trial) -> str:
    flags = GPT.plus(f"{BF16} {REPEATABLE}").prepare(trial)
    plain = trial.train(flags)
    for granularity in ("selective", "full"):
        run = trial.train(f"{flags} --recompute-granularity {granularity}")
        require_same_bits(run, plain, f"{granularity} recomputation")
    return "selective and full recomputation change no bit, with dropout"


CHECKS = [
    Check("resume/bf16", partial(resumes_to_the_bit, GPT.plus(BF16))),
    Check("resume/fp8", partial(resumes_to_the_bit, LLAMA.plus(FP8))),
    Check("resume/cpu-and-back", resumes_on_the_cpu_and_back),
    Check("recompute", recomputes_to_the_bit),
]
