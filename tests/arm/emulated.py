"""Runs the Arm build under qemu-user, and compares it with this machine's. See scripts/test-arm."""

import argparse
import json
import math
import os
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
SECONDS_ALLOWED = 900

# Sizes that leave a rest for every vector and tile, with dropout, and a blend whose lags tie.
TRAIN = """train --device cpu --threads 2 --tokenizer-type ByteTokenizer --split 1 --eval-iters 0
    --data-path 0.1 a_text_document 0.3 b_text_document 0.6 c_text_document
    --num-layers 2 --hidden-size 72 --ffn-hidden-size 106 --num-attention-heads 4
    --seq-length 37 --max-position-embeddings 37 --micro-batch-size 2 --global-batch-size 4
    --train-iters 6 --lr 0.003 --lr-decay-style cosine --lr-warmup-iters 1"""
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2"""
BF16 = f"--bf16 {LLAMA}"
FP16 = "--fp16 --initial-loss-scale 1024"
# Relative, for loss and gradient norm. Sums in another order can turn a 16-bit value's last place.
FP32_TOLERANCE = 1e-5
NARROW_TOLERANCE = 2e-3

WORDS = "the quick brown fox naïve Ærø żółć δρόμος ёлка 日本語 한글 🙂 12,5 it's".split()

Steps = list[dict[str, float]]


class Failure(Exception):
    pass


def expect(condition: bool, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


@dataclass(frozen=True)
class Machine:
    """One build of the program on one CPU, at work in `folder`."""

    name: str
    command: list[str]
    folder: Path

    def run(self, arguments: str, **variables: str) -> str:
        command = self.command + shlex.split(arguments)
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            errors="backslashreplace",
            timeout=SECONDS_ALLOWED,
        )
        expect(
            done.returncode == 0,
            f"status {done.returncode} from {shlex.join(command)}\n{done.stdout}{done.stderr}",
        )
        return done.stdout

    def train(self, flags: str, command: str = TRAIN) -> Steps:
        metrics = self.folder / f"{self.name}.jsonl"
        metrics.unlink(missing_ok=True)
        self.run(f"{command} {flags} --metrics-file {metrics.name}")
        return read_steps(metrics)


@dataclass(frozen=True)
class Machines:
    host: Machine
    newest: Machine  # With bf16 instructions and SVE.
    oldest: Machine  # Armv8.0, where any later instruction is fatal, and with pages of 64 KiB.

    @staticmethod
    def at(folder: Path, options: argparse.Namespace) -> "Machines":
        def emulated(name: str, *cpu: str) -> Machine:
            qemu = ["qemu-aarch64", "-L", str(options.root.resolve()), *cpu]
            return Machine(name, [*qemu, str(options.arm.resolve())], folder)

        return Machines(
            Machine("host", [str(options.host.resolve())], folder),
            emulated("newest", "-cpu", "max,pauth=off"),
            emulated("oldest", "-cpu", "cortex-a53", "-p", "65536"),
        )


def read_steps(metrics: Path) -> Steps:
    return [line for line in map(json.loads, metrics.read_text().splitlines()) if "loss" in line]


def compare(actual: Steps, expected: Steps, tolerance: float) -> float:
    """Returns the largest relative difference."""
    expect(len(actual) == len(expected) > 0, f"{len(actual)} steps, not {len(expected)}")
    largest = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        allowed = dict.fromkeys(["iteration", "consumed_tokens", "loss_scale", "skipped"], 0.0)
        allowed |= {"lr": 1e-14, "loss": tolerance, "grad_norm": tolerance}
        for field, share in allowed.items():
            expect(
                math.isclose(got[field], wanted[field], rel_tol=share),
                f"{field} of step {wanted['iteration']} is {got[field]}, not {wanted[field]}",
            )
        largest = max(largest, *(abs(got[f] / wanted[f] - 1) for f in ("loss", "grad_norm")))
    return largest


def write_text(path: Path, step: int) -> None:
    words = [WORDS[(place * place // step) % len(WORDS)] for place in range(600)]
    paragraphs = [" ".join(words[at : at + 15]) for at in range(0, len(words), 15)]
    path.write_text("\n\n".join(paragraphs), encoding="utf-8")


def write_data(host: Machine) -> None:
    for step, name in enumerate("abc", start=3):
        write_text(host.folder / f"{name}.txt", step)
        host.run(
            f"preprocess --input {name}.txt --output-prefix {name} --tokenizer-type ByteTokenizer"
        )


def selftest(on: Machines) -> str:
    lines = on.newest.run("selftest --device cpu --threads 2").splitlines()
    for target in ("NEON BF16", "NEON"):
        expect(any(f", {target})" in line for line in lines), f"{target} was not checked")
    return lines[-1]


def targets(on: Machines) -> str:
    for machine, target in ((on.newest, "NEON BF16 (also runs NEON)"), (on.oldest, "NEON")):
        report = machine.run("--version")
        expect(f"SIMD target {target}\n" in report, f"the {machine.name} CPU says {report}")
    return "NEON BF16 only where the CPU has it"


def training(flags: str, tolerance: float, on: Machines) -> str:
    write_data(on.host)
    expected = on.host.train(flags)
    expect(expected[-1]["loss"] < 0.9 * expected[0]["loss"], "the model learnt nothing")
    apart = max(compare(arm.train(flags), expected, tolerance) for arm in (on.newest, on.oldest))
    return f"within {apart:.0e}"


def resuming(flags: str, tolerance: float, on: Machines) -> str:
    """The run moves to Arm after two steps, and back after four."""
    write_data(on.host)
    expected = on.host.train(flags)
    flags += " --save run --load run --save-interval 2 --exit-interval 2"
    steps = [step for machine in (on.host, on.newest, on.host) for step in machine.train(flags)]
    return f"within {compare(steps, expected, tolerance):.0e}"


def two_ranks(flags: str, tolerance: float, on: Machines) -> str:
    """Started apart, since --nproc would need the kernel to run Arm programs by itself."""
    write_data(on.host)
    expected = on.host.train(f"{flags} --nproc 2")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    job = f"{TRAIN} {flags} --world_size 2 --dist_url {address} --metrics-file ranks.jsonl"
    secret = secrets.token_hex(16)
    with ThreadPoolExecutor(2) as pool:
        ranks = [
            pool.submit(on.newest.run, f"{job} --rank {rank}", BEVATRON_JOB_SECRET=secret)
            for rank in range(2)
        ]
    for rank in ranks:
        rank.result()
    return f"within {compare(read_steps(on.host.folder / 'ranks.jsonl'), expected, tolerance):.0e}"


def generation(on: Machines) -> str:
    write_data(on.host)
    on.host.train(f"{LLAMA} --train-iters 60 --save run --save-interval 60")
    command = "generate --device cpu --load run --prompt 'the żółć' --tokens 24 --seed 3"
    expected = on.host.run(command)
    text = on.oldest.run(command)
    expect(
        text == expected and len(set(text)) > 8, f"{text!r}, where this machine has {expected!r}"
    )
    return "the same text"


def tokenizers(on: Machines) -> str:
    """Most of the text's bytes are negative as an x86 `char`, and positive as an Arm one."""
    folder = on.host.folder
    write_text(folder / "text.txt", 7)
    for name in ("model", "pieces", "prefix"):
        model = shlex.quote(str(FIXTURES / "folders" / name))
        for machine in (on.host, on.oldest):
            machine.run(
                "preprocess --input text.txt --tokenizer-type HuggingFaceTokenizer "
                f"--tokenizer-model {model} --output-prefix {machine.name} --overwrite"
            )
        for kind in ("bin", "idx"):
            ours, theirs = (folder / f"{who}_text_document.{kind}" for who in ("host", "oldest"))
            expect(ours.read_bytes() == theirs.read_bytes(), f"{name} gives another .{kind} file")
    return "the same files"


def first_release(on: Machines) -> str:
    """Runs of every kind that were stored on x86 go on as they did there."""
    folder = on.host.folder
    subprocess.run(["tar", "xzf", FIXTURES / "releases/0.1.0.tar.gz"], cwd=folder, check=True)
    apart = 0.0
    for name in ("decoder", "records", "questions", "retro", "vision"):
        command = "train " + (folder / f"{name}.flags").read_text()
        steps = on.oldest.train(f"--load {name}", command)
        apart = max(apart, compare(steps, read_steps(folder / f"{name}.jsonl"), 1e-4))
    return f"within {apart:.0e}"


# The longest starts first.
CHECKS: dict[str, Callable[[Machines], str]] = {
    "selftest": selftest,
    "targets": targets,
    "training in fp32": partial(training, "", FP32_TOLERANCE),
    "training in bf16": partial(training, BF16, NARROW_TOLERANCE),
    "training in fp16": partial(training, FP16, NARROW_TOLERANCE),
    "resuming in fp32": partial(resuming, LLAMA, FP32_TOLERANCE),
    "resuming in bf16": partial(resuming, BF16, NARROW_TOLERANCE),
    "two data ranks in fp16": partial(
        two_ranks, f"{FP16} --use-distributed-optimizer", NARROW_TOLERANCE
    ),
    "two tensor ranks in bf16": partial(
        two_ranks, f"{BF16} --tensor-model-parallel-size 2", NARROW_TOLERANCE
    ),
    "generation": generation,
    "tokenizers": tokenizers,
    "the first release's runs": first_release,
}


def passes(options: argparse.Namespace, name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        try:
            verdict = f"ok, {CHECKS[name](Machines.at(Path(folder), options))}"
        except (Failure, subprocess.SubprocessError) as failure:
            verdict = f"FAILED: {failure}"
    print(f"Arm: {name}: {verdict}\n", end="", flush=True)
    return verdict.startswith("ok")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", type=Path, required=True, help="this machine's program")
    parser.add_argument("--arm", type=Path, required=True, help="the program for Arm")
    parser.add_argument("--root", type=Path, required=True, help="the folder of its libraries")
    parser.add_argument("words", nargs="*", help="run only the checks whose names contain one")
    options = parser.parse_args()
    for word in options.words:
        if not any(word in name for name in CHECKS):
            parser.error(f"no check's name contains {word!r}; there are: {', '.join(CHECKS)}")
    names = [name for name in CHECKS if any(word in name for word in options.words or [""])]
    with ThreadPoolExecutor(int(os.environ.get("JOBS", 2))) as pool:
        return 0 if all(list(pool.map(partial(passes, options), names))) else 1


if __name__ == "__main__":
    sys.exit(main())
