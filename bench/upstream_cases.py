"""Checks bevatron on the flags of Megatron-LM's own functional tests.

  upstream_cases.py plan      plans every case as it is
  upstream_cases.py all       trains every distinct case, shrunk, on its layout and on one rank
  upstream_cases.py 12        the same for a seeded sample of 12
  upstream_cases.py NAME      the same for the cases whose names hold NAME

The cases are a JSON list, in which each has a `source`, a `world_size` and its `flags`. A case that
has a narrow precision is also trained in fp32, where a wrong sum cannot hide in the rounding.
"""

import argparse
import functools
import json
import math
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from runs import BENCH, BEVATRON

CASES = BENCH.parent.parent / "shared" / "reference" / "upstream_flag_sets.json"
MOST_RANKS = 8
STEPS = 3
# Relative. In 16 bits they are four roundings, and in 8 bits one.
TOLERANCES = {"fp32": 1e-4, "fp16": 4 * 2**-11, "bf16": 4 * 2**-8, "fp8": 2**-4}

TENSOR = "--tensor-model-parallel-size"
PIPELINE = "--pipeline-model-parallel-size"
CONTEXT = "--context-parallel-size"
EXPERT = "--expert-model-parallel-size"
EXPERT_TENSOR = "--expert-tensor-parallel-size"
GROUP = "--microbatch-group-size-per-virtual-pipeline-stage"
# What divides a run among ranks.
LAYOUT = f"""{TENSOR} {PIPELINE} {CONTEXT} {EXPERT} {EXPERT_TENSOR} {GROUP} --sequence-parallel
--tp-comm-overlap --cp-comm-type --hierarchical-context-parallel-sizes
--pipeline-model-parallel-layout --num-layers-per-virtual-pipeline-stage
--num-virtual-stages-per-pipeline-rank --decoder-first-pipeline-num-layers
--decoder-last-pipeline-num-layers --account-for-embedding-in-pipeline-split
--account-for-loss-in-pipeline-split --use-distributed-optimizer --use-megatron-fsdp
--use-torch-fsdp2 --data-parallel-sharding-strategy --outer-dp-sharding-strategy
--num-distributed-optimizer-instances --fp8-param-gather"""
NARROW = """--bf16 --fp16 --initial-loss-scale --fp8-format --fp8-recipe --fp8-param-gather
--first-last-layers-bf16"""
FILES = """--data-path --split --data-cache-path --vocab-file --merge-file --tokenizer-model
--tokenizer-type --vocab-size"""
TINY = f"""--hidden-size 32 --num-attention-heads 8 --seq-length 32 --max-position-embeddings 32
--micro-batch-size 1 --lr 1e-3 --eval-interval {STEPS} --threads 1"""
# These only replace what a case has, and never a 0.
SMALLER = """--ffn-hidden-size 64 --kv-channels 8 --moe-ffn-hidden-size 16
--moe-shared-expert-intermediate-size 16 --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8
--qk-pos-emb-head-dim 4 --v-head-dim 8 --linear-key-head-dim 8 --linear-value-head-dim 8
--make-vocab-size-divisible-by 8 --lr-decay-iters 8 --lr-decay-samples 64 --lr-warmup-samples 4
--min-lr 1e-4 --decoupled-lr 2e-3 --decoupled-min-lr 1e-4 --save-interval 2
--save-retain-interval 2 --exit-interval 100 --log-interval 1 --save saved --load saved
--tensorboard-dir events"""
# A new run of three steps never comes to what these do.
UNREACHED = """--use-checkpoint-opt_param-scheduler --exit-interval --exit-duration-in-mins
--distributed-timeout-minutes"""
FIM_TOKENS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<|endoftext|>"]

Flags = dict[str, tuple[str, ...]]
Run = tuple[tuple[str, tuple[str, ...]], ...]


@dataclass(frozen=True)
class Case:
    name: str
    ranks: int
    flags: Flags


def parse(text: str) -> Flags:
    flags: Flags = {}
    name = ""
    for word in shlex.split(text):
        if word.startswith("--"):
            flags[name := word] = ()
        else:
            flags[name] += (word,)
    return flags


def without(flags: Flags, names: Iterable[str]) -> Flags:
    dropped = set(names)
    return {name: values for name, values in flags.items() if name not in dropped}


def number(flags: Flags, name: str, default: int = 1) -> int:
    return int(flags[name][0]) if name in flags else default


def call(command: str, flags: Flags, folder: str | None = None) -> str:
    """The error of a command, or nothing."""
    words = [word for name, values in flags.items() for word in (name, *values)]
    result = subprocess.run(
        [Path(BEVATRON).resolve(), command, *words],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    error = result.stderr[max(result.stderr.find("error: "), 0) :].strip()
    return "" if result.returncode == 0 else error or f"status {result.returncode}"


def read_cases(file: Path = CASES) -> list[Case]:
    return [
        Case(case["source"].split("/")[-2], case["world_size"], parse(case["flags"]))
        for case in json.loads(file.read_text())
    ]


def plan_error(case: Case) -> str:
    """A case's tokenizer is only a path, so a plan is told the size of the vocabulary."""
    size = {"--vocab-size": ("256000",)} if "--tokenizer-model" in case.flags else {}
    return call("plan", size | case.flags | {"--world-size": (str(case.ranks),)})


def fit_ranks(flags: Flags, ranks: int) -> int:
    """Halves axes, in place, until both grids fit. Returns the number of replicas."""
    while True:
        tensor, stages = number(flags, TENSOR), number(flags, PIPELINE)
        dense = tensor * number(flags, CONTEXT) * stages
        sparse = number(flags, EXPERT_TENSOR, tensor) * number(flags, EXPERT) * stages
        if max(dense, sparse) <= ranks:
            return ranks // dense
        axes = [TENSOR, CONTEXT] if dense > ranks else [EXPERT, EXPERT_TENSOR, TENSOR]
        axis = max(axes, key=lambda name: number(flags, name))
        flags[axis] = (str(number(flags, axis) // 2),)


def shrunk(case: Case) -> Flags:
    """The layers and experts stay as many as they were, since layouts count them."""
    flags = without(case.flags, FILES.split()) | parse(TINY)
    flags |= {n: values for n, values in parse(SMALLER).items() if flags.get(n, ("0",)) != ("0",)}
    ranks = min(case.ranks, MOST_RANKS)
    replicas = fit_ranks(flags, ranks)
    # Enough to fill the pipeline, and to sum two microbatches on each rank.
    microbatches = 2 * number(flags, GROUP) if GROUP in flags else max(number(flags, PIPELINE), 2)
    batch = replicas * microbatches
    sizes = f"--nproc {ranks} --eval-iters {min(number(flags, '--eval-iters'), 1)}"
    if "--step-batch-size-schedule" in flags:
        sizes += f" --step-batch-size-schedule '0:{batch} {32 * batch}:{2 * batch}'"
        samples = batch + 2 * batch * (STEPS - 1)
    else:
        sizes += f" --global-batch-size {batch}"
        samples = batch * STEPS
    length = {"--train-samples": samples, "--train-iters": STEPS, "--eval-global-batch-size": batch}
    flags |= parse(sizes) | {name: (str(size),) for name, size in length.items() if name in flags}
    if "--swiglu" in flags:
        flags["--ffn-hidden-size"] = ("64",)
    if "--fp16" in flags:  # The default would spend all steps on falling.
        flags["--initial-loss-scale"] = ("256",)
    if "--finetune" in flags:
        flags["--load"] = ("base",)
    if "--fim-data" in flags:  # It cuts the text of the tokens, which mock data lacks.
        return flags | parse("--data-path text_text_document --split 8,1,1 --tokenizer-model words")
    return flags | parse("--mock-data --vocab-size 100")


def on_one_rank(flags: Flags) -> Flags:
    return without(flags, [*LAYOUT.split(), "--nproc"])


def in_fp32(flags: Flags) -> Flags:
    iterates_in_bf16 = flags.get("--optimizer") == ("muon",)
    wider = parse("--muon-fp32-matmul-prec high" if iterates_in_bf16 else "")
    return without(flags, NARROW.split()) | wider


def write_text(folder: str) -> str:
    """A data set, and a tokenizer of letters that has the tokens of fill-in-the-middle."""
    letters = "abcdefgh"
    ids = {token: place for place, token in enumerate([*letters, *FIM_TOKENS])}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "added_tokens": [{"id": ids[t], "content": t, "special": True} | plain for t in FIM_TOKENS],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    }
    words = Path(folder, "words")
    words.mkdir()
    (words / "tokenizer.json").write_text(json.dumps(tokenizer))
    (words / "tokenizer_config.json").write_text(json.dumps({"eos_token": FIM_TOKENS[-1]}))
    draw = random.Random(0)
    texts = ("".join(draw.choices(letters, k=draw.randrange(4, 30))) for _ in range(400))
    Path(folder, "text.txt").write_text("\n\n".join(texts))
    flags = "--input text.txt --output-prefix text --tokenizer-model words --append-eod"
    return call("preprocess", parse(flags), folder)


def train(flags: Flags) -> list[dict[str, float]] | str:
    """The lines of the metrics file, or an error."""
    with tempfile.TemporaryDirectory() as folder:
        error = write_text(folder) if "--fim-data" in flags else ""
        if "--finetune" in flags:
            fresh = without(on_one_rank(flags), ["--finetune", "--load", "--tensorboard-dir"])
            error += call("train", fresh | parse("--save base --exit-interval 1"), folder)
        if error := error or call("train", flags | parse("--metrics-file metrics"), folder):
            return error
        return [json.loads(line) for line in Path(folder, "metrics").read_text().splitlines()]


@functools.cache
def idle_flags() -> set[str]:
    reference = subprocess.check_output([BEVATRON, "help", "--markdown"], text=True)
    section = reference.split("\n## Accepted with no effect")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(--[\w-]+)`", " ".join(cells)))


def identity(flags: Flags) -> Run:
    """Equal for runs that differ only in flags that have no effect on them."""
    return tuple(sorted(without(flags, [*idle_flags(), *UNREACHED.split()]).items()))


def precision_of(flags: Flags) -> str:
    names = {"--fp8-format": "fp8", "--bf16": "bf16", "--fp16": "fp16"}
    return next((name for flag, name in names.items() if flag in flags), "fp32")


def largest_difference(ours: list[dict[str, float]], alone: list[dict[str, float]]) -> float:
    """Relative, over all losses and gradient norms. It is infinite unless all steps were taken."""
    steps = [line for line in ours if "loss" in line and not line["skipped"]]
    if len(steps) != STEPS or [line.keys() for line in ours] != [line.keys() for line in alone]:
        return math.inf
    differences = [
        abs(line[field] - other[field]) / abs(other[field]) if line[field] != other[field] else 0
        for line, other in zip(ours, alone, strict=True)
        for field in line
        if field.endswith("loss") or field in ("grad_norm", "lr", "consumed_samples")
    ]
    return max(differences) if all(map(math.isfinite, differences)) else math.inf


def distinct(cases: Iterable[Case]) -> list[Case]:
    """Shrunk, with the first name of those that are then alike."""
    found: dict[Run, Case] = {}
    for case in cases:
        flags = shrunk(case)
        found.setdefault(identity(flags), Case(case.name, number(flags, "--nproc"), flags))
    return list(found.values())


def compare(cases: list[Case], jobs: int) -> list[str]:
    """Trains shrunk cases, each run once. Prints a line for each, and returns those that fail."""
    wide = [Case(c.name, c.ranks, in_fp32(c.flags)) for c in cases]
    unique = {identity(case.flags): case for case in [*cases, *wide]}.values()
    failures = []
    with ThreadPoolExecutor(jobs) as pool:
        runs = {identity(f): f for case in unique for f in (on_one_rank(case.flags), case.flags)}
        results = {run: pool.submit(train, flags) for run, flags in runs.items()}
        for case in unique:
            ours = results[identity(case.flags)].result()
            alone = results[identity(on_one_rank(case.flags))].result()
            precision = precision_of(case.flags)
            if isinstance(ours, str) or isinstance(alone, str):
                passed, verdict = False, ours if isinstance(ours, str) else f"on one rank: {alone}"
            else:
                difference = largest_difference(ours, alone)
                passed, verdict = difference <= TOLERANCES[precision], f"{difference:.1e}"
            line = f"{'ok  ' if passed else 'FAIL'} {precision:4} {case.name}: {verdict}"
            print(line, flush=True)
            failures += [] if passed else [line]
    return failures


def stopped(cases: list[Case], jobs: int) -> dict[str, str]:
    """The errors of those that do not plan, by name."""
    with ThreadPoolExecutor(jobs) as pool:
        errors = pool.map(plan_error, cases)
        return {case.name: error for case, error in zip(cases, errors, strict=True) if error}


def refusals(flags: Flags) -> str:
    """Without a model no plan is made, so this costs little."""
    error = call("plan", without(flags, ["--num-layers"]))
    return "\n".join(re.findall(r"^(?:error: |  )(.* is refused: .*)", error, re.MULTILINE))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("which", help="plan, all, a number, or a part of a name")
    parser.add_argument("--cases", type=Path, default=CASES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1)
    options = parser.parse_args()
    cases = read_cases(options.cases)
    if options.which == "plan":
        errors = stopped(cases, options.jobs)
        for name, error in errors.items():
            print(f"{name}: {error}")
        print(f"{len(cases) - len(errors)} of {len(cases)} cases plan")
        return
    if options.which != "all" and not options.which.isdigit():
        cases = [case for case in cases if options.which in case.name]
    chosen = distinct(cases)
    if options.which.isdigit():
        chosen = random.Random(options.seed).sample(chosen, min(int(options.which), len(chosen)))
    refused = {case.name: refusals(case.flags) for case in chosen}
    for name in filter(refused.get, refused):
        print(f"left out {name}: {refused[name]}")
    chosen = [case for case in chosen if not refused[case.name]]
    failures = compare(chosen, options.jobs)
    print(f"{len(chosen)} distinct cases trained; {len(failures)} comparisons failed")
    sys.exit(1 if failures or not chosen else 0)


if __name__ == "__main__":
    main()
