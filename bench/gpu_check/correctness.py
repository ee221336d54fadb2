"""Whether the device computes what the CPU does."""

import math
import shutil
from collections.abc import Callable
from functools import partial

from gpu_check.machine import BUNDLE, CannotRunError, CheckError, Machine, Steps

# cuDNN draws its own attention dropout, so only the other kind can be compared.
GPT = (
    "--data-path text_text_document --tokenizer-type ByteTokenizer --split 100,0,0 --num-layers 2 "
    "--hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 2 --seq-length 80 "
    "--max-position-embeddings 80 --micro-batch-size 2 --global-batch-size 4 --train-iters 10 "
    "--lr 3e-4 --attention-dropout 0 --threads 1"
)
LLAMA = (
    f"{GPT} --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --num-attention-heads 4 --group-query-attention "
    "--num-query-groups 2 --reset-attention-mask --reset-position-ids"
)

# Flags, and the relative difference allowed in a loss or gradient norm. In 16 bits that is ten
# times the CPU's own distance from fp32 on these runs, and in fp8 three times.
PRECISIONS = {
    "GPT in fp32": (GPT, 1e-4),
    "GPT in fp16": (f"{GPT} --fp16 --loss-scale 1024", 3e-3),
    "LLaMA in bf16": (f"{LLAMA} --bf16", 5e-3),
    "LLaMA in fp8": (f"{LLAMA} --bf16 --fp8-format hybrid", 4e-2),
}
LAYOUTS = {
    "data": "--use-distributed-optimizer",
    "tensor": "--tensor-model-parallel-size 2 --sequence-parallel",
    "pipeline": "--pipeline-model-parallel-size 2",
}


def prepare_text(machine: Machine) -> str:
    """Text gives a model something to learn, and documents of all lengths. These files will do."""
    text = "\n\n".join(file.read_text() for file in sorted(BUNDLE.rglob("*.py")))
    (machine.folder / "text.txt").write_text(text)
    machine.bevatron(
        "preprocess --input text.txt --output-prefix text --tokenizer-type ByteTokenizer "
        "--append-eod"
    )
    return f"{len(text):,} bytes of text"


def compare(actual: Steps, expected: Steps, tolerance: float) -> str:
    pairs = [
        (ours[name] or math.inf, theirs[name] or math.nan)  # A skipped step has nulls.
        for ours, theirs in zip(actual, expected, strict=True)
        for name in ("loss", "grad_norm")
    ]
    differences = [abs(ours / theirs - 1) for ours, theirs in pairs]
    verdict = f"losses and norms differ by up to {max(differences):.1e} (limit {tolerance:.0e})"
    if not all(difference <= tolerance for difference in differences):
        raise CheckError("\n".join([verdict, *(f"{a} against {b}" for a, b in pairs)]))
    return verdict


def selftest(machine: Machine) -> str:
    return machine.bevatron(f"selftest --device {machine.device}").splitlines()[-1]


def sanitize(machine: Machine, options: str) -> str:
    if machine.device == "cpu":
        raise CannotRunError("it needs a GPU")
    tool = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    if tool is None:
        raise CannotRunError("compute-sanitizer is not installed")
    try:
        under = [tool, "--error-exitcode", "9", *options.split()]
        return machine.bevatron("selftest --device cuda", under=under).splitlines()[-1].strip("= ")
    except CheckError as error:
        if "Device not supported" in str(error):
            raise CannotRunError("compute-sanitizer refuses this device") from None
        raise


def against_cpu(machine: Machine, flags: str, tolerance: float) -> str:
    if "--fp8" in flags and machine.device == "cuda" and machine.gpus[0][1] < 9:
        raise CannotRunError("fp8 needs Hopper or newer")
    expected = machine.train(f"{flags} --device cpu")
    return compare(machine.train_on_device(flags), expected, tolerance)


def two_ranks(machine: Machine, layout: str, links: str) -> str:
    if links == "nccl" and (machine.device == "cpu" or len(machine.gpus) < 2):
        raise CannotRunError("NCCL needs two GPUs")
    both = machine.train_on_device(f"{GPT} {layout} --nproc 2 --distributed-backend {links}")
    return compare(both, machine.train_on_device(GPT), 1e-4)


def checks(machine: Machine) -> dict[str, Callable[[], str]]:
    """They may run side by side."""
    found: dict[str, Callable[[], str]] = {
        "selftest": partial(selftest, machine),
        "compute-sanitizer, memory": partial(sanitize, machine, "--tool memcheck"),
        "compute-sanitizer, races in our kernels": partial(
            sanitize, machine, "--tool racecheck --kernel-name kns=bevatron"
        ),
    }
    for name, (flags, tolerance) in PRECISIONS.items():
        found[f"{name} against the CPU"] = partial(against_cpu, machine, flags, tolerance)
    for links, way in (("gloo", "host staging"), ("nccl", "NCCL")):
        for axis, layout in LAYOUTS.items():
            name = f"two {axis}-parallel ranks through {way} against one"
            found[name] = partial(two_ranks, machine, layout, links)
    return found
