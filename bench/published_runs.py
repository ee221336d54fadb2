"""Sets the step times of `bevatron plan` beside those of published runs of other trainers.

It prints the table of docs/reference/planning.md, and needs no GPU. The sources give tokens a
second for each GPU, which become a step's time here.
"""

import json
import statistics
import subprocess
from dataclasses import dataclass

from runs import BEVATRON

LLAMA = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights "
)
GROUPED = LLAMA + "--group-query-attention --num-query-groups 8 "


def sizes(layers: int, hidden: int, ffn: int, heads: int, vocabulary: int) -> str:
    return (
        f"--num-layers {layers} --hidden-size {hidden} --ffn-hidden-size {ffn} "
        f"--num-attention-heads {heads} --vocab-size {vocabulary}"
    )


MODELS = {
    "GPT-3 175B": sizes(96, 12288, 49152, 96, 51200),
    "Llama 2 7B": LLAMA + sizes(32, 4096, 11008, 32, 32000),
    "Llama 2 70B": GROUPED + sizes(80, 8192, 28672, 64, 32000),
    "Llama 3 8B": GROUPED + sizes(32, 4096, 14336, 32, 128256),
    "Llama 3 70B": GROUPED + sizes(80, 8192, 28672, 64, 128256),
}

# Each is a repository, a commit and a file. NeMo and Megatron Bridge run on Megatron Core.
NEMO = "NVIDIA/NeMo 35029a0 docs/source/performance/performance_summary.md"
BRIDGE = "NVIDIA-NeMo/Megatron-Bridge 00b7660 docs/performance-summary.md"
TITAN = "pytorch/torchtitan b5bcd76 benchmarks/llama3_h100_202412_torchtitan.md"
TITAN_TP = "pytorch/torchtitan b5bcd76 benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md"
TITAN_H200 = "pytorch/torchtitan b5bcd76 benchmarks/llama3-8b_h200_202506_trainy-whitefiber.md"


@dataclass(frozen=True)
class Published:
    source: str
    model: str
    gpus: int
    length: int
    batch: int
    tokens_per_second: float  # Of one GPU.
    micro_batch: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    chunks: int = 1
    fp8: bool = True
    fully_sharded: bool = False
    recomputed: bool = False
    device: str = "h100"

    @property
    def seconds(self) -> float:
        return self.batch * self.length / self.gpus / self.tokens_per_second

    def layout(self) -> str:
        axes = {"TP": self.tp, "CP": self.cp, "PP": self.pp, "chunks": self.chunks}
        words = [f"{axis} {size}" for axis, size in axes.items() if size > 1]
        words += ["FSDP"] * self.fully_sharded + ["recomputed"] * self.recomputed
        return ", ".join([*words, "fp8" if self.fp8 else "bf16"])

    def flags(self) -> list[str]:
        text = (
            f"{MODELS[self.model]} --bf16 --attention-dropout 0 --hidden-dropout 0 "
            f"--device {self.device} --world-size {self.gpus} --seq-length {self.length} "
            f"--global-batch-size {self.batch} --micro-batch-size {self.micro_batch} "
            f"--tensor-model-parallel-size {self.tp} --context-parallel-size {self.cp} "
            f"--pipeline-model-parallel-size {self.pp} --use-distributed-optimizer "
            f"--num-virtual-stages-per-pipeline-rank {self.chunks}"
        )
        optional = {
            "--sequence-parallel --tp-comm-overlap": self.tp > 1,
            "--fp8-format hybrid": self.fp8,
            "--use-megatron-fsdp": self.fully_sharded,
            "--recompute-granularity full": self.recomputed,
        }
        return " ".join([text, *(flag for flag, given in optional.items() if given)]).split()


# Where torchtitan recomputes selected ops, the plan recomputes none. Its pages leave the length
# out where it is the 8,192 of its Llama 3 configurations.
RUNS = [
    Published(NEMO, "Llama 2 7B", 8, 4096, 128, 16934),
    Published(NEMO, "Llama 2 70B", 64, 4096, 128, 1728, tp=4, pp=4, chunks=20),
    Published(NEMO, "GPT-3 175B", 128, 2048, 256, 716, tp=4, pp=8, chunks=6),
    Published(NEMO, "Llama 3 70B", 64, 8192, 128, 1524, tp=4, cp=2, pp=4, chunks=5),
    Published(NEMO, "Llama 2 7B", 128, 131072, 32, 2260, tp=4, cp=4),
    Published(BRIDGE, "Llama 3 8B", 8, 8192, 128, 14451, fully_sharded=True),
    Published(BRIDGE, "Llama 3 70B", 64, 8192, 128, 1602, tp=4, pp=8, chunks=5),
    Published(BRIDGE, "Llama 3 8B", 8, 8192, 128, 30624, 2, device="b200"),
    Published(TITAN_H200, "Llama 3 8B", 32, 8192, 64, 10938, 2, fully_sharded=True, device="h200"),
    Published(TITAN, "Llama 3 8B", 8, 8192, 16, 6667, 2, fp8=False, fully_sharded=True),
    Published(TITAN, "Llama 3 8B", 128, 8192, 256, 6514, 2, fp8=False, fully_sharded=True),
    Published(TITAN, "Llama 3 8B", 8, 131072, 2, 1071, cp=4, fully_sharded=True, recomputed=True),
    Published(
        TITAN_TP,
        "Llama 3 70B",
        256,
        8192,
        512,
        652.4,
        16,
        tp=8,
        fp8=False,
        fully_sharded=True,
        recomputed=True,
    ),
]


def planned_seconds(run: Published) -> float:
    command = [BEVATRON, "plan", "--json", "--layouts", "0", *run.flags()]
    plan = subprocess.run(command, capture_output=True, text=True, check=False)
    if plan.returncode != 0:
        raise SystemExit(plan.stderr)
    return float(json.loads(plan.stdout)["estimated_step_seconds"])


def main() -> None:
    print("| Source | Model | GPUs | Batch | Layout | Published | `plan` | Error |")
    print("|---" * 8 + "|")
    errors = []
    for run in RUNS:
        seconds = planned_seconds(run)
        errors.append(seconds / run.seconds - 1)
        trainer = run.source.split()[0].split("/")[1]
        print(
            f"| {trainer} | {run.model} | {run.gpus} {run.device.upper()} "
            f"| {run.batch} x {run.length:,} | {run.layout()} "
            f"| {run.seconds:.2f} s | {seconds:.2f} s | {errors[-1]:+.0%} |"
        )
    print(f"\nThe median error is {statistics.median(map(abs, errors)):.0%} either way.")


if __name__ == "__main__":
    main()
