"""Every op against its reference, alone and under compute-sanitizer."""

import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial

from gpu_check.errors import CannotRunError, CheckError
from gpu_check.models import BF16, LLAMA
from gpu_check.trial import COMPOSED_IN_FP32, NO_FP8_UNITS, Check, Trial, Turn, find

# selftest includes shapes that the libraries do not take, to check what runs in their place.
FALLBACKS = (
    "its scores have a soft cap",
    COMPOSED_IN_FP32,
    NO_FP8_UNITS,
    "the fp8 units need widths that are multiples of 16",
    "cuBLASLt has no kernel for some products",
)
# On a busy machine the program may take more than the default of ten seconds to reach the driver.
EVERY_TOOL = "--error-exitcode 9 --launch-timeout 120"
OUR_KERNELS = "--kernel-name kns=bevatron"
SECONDS = 210  # It compiles some thirty of cuDNN's plans.


def run_selftest(trial: Trial, under: Sequence[str] = ()) -> str:
    return trial.bevatron("selftest", under=under, expected=FALLBACKS)


def run_training(trial: Trial, under: Sequence[str]) -> str:
    model = LLAMA.plus(f"{BF16} --train-iters 2 --reset-attention-mask --hidden-dropout 0.1")
    return trial.train(model.prepare(trial), under=under).output


def selftest(trial: Trial) -> str:
    output = run_selftest(trial)
    verdict = find(r"^([1-9]\d* passed, 0 failed)", output)
    if trial.machine.device == "cpu":
        return verdict
    lines = re.findall(r"^nccl\b.*", output, re.MULTILINE)
    if not lines:
        raise CheckError(f"{verdict}, but no line is about NCCL")
    trial.note("\n".join(lines))
    return f"{verdict}, on " + find(r"^fused attention +bf16 +(cuda, .*), aligned +ok", output)


def sanitize(options: str, run: Callable[[Trial, Sequence[str]], str], trial: Trial) -> str:
    if trial.machine.rehearsal:
        raise CannotRunError("it needs a real GPU")
    name = "compute-sanitizer"
    tool = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
    if tool is None:
        raise CannotRunError(f"{name} is not installed")
    try:
        output = run(trial, [tool, *f"{EVERY_TOOL} {options}".split()])
    except CheckError:
        logs = (log.read_text("utf-8", errors="replace") for log in trial.logs.glob("*.log"))
        if any("Device not supported" in log for log in logs):
            raise CannotRunError(f"{name} refuses this device") from None
        raise
    return find(r"^=+ (\w+ SUMMARY: 0 .*)", output)


# NVIDIA's libraries probe the driver with calls that are meant to fail. bevatron checks its own.
MEMCHECK = "--tool memcheck --report-api-errors no"
RACECHECK = "--tool racecheck"

SANITIZED = {
    "memory": partial(sanitize, f"{MEMCHECK} {OUR_KERNELS}", run_selftest),
    "races": partial(sanitize, f"{RACECHECK} {OUR_KERNELS}", run_selftest),
    # This one also covers the libraries' kernels, on the operands that we give them.
    "training": partial(sanitize, MEMCHECK, run_training),
}

CHECKS = [
    Check("selftest", selftest, SECONDS),
    *(Check(f"sanitizer/{name}", run, SECONDS, Turn.LAST) for name, run in SANITIZED.items()),
]
