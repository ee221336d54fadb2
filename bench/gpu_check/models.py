"""The small models that are compared with the CPU, and their data."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pictures

from gpu_check.machine import SAMPLE_TEXT
from gpu_check.trial import Trial

FP32 = ""
FP16 = "--fp16 --loss-scale 1024"
BF16 = "--bf16"
FP8 = "--bf16 --fp8-format hybrid"
BOTH_DROPOUTS = "--hidden-dropout 0.1 --attention-dropout 0.1"

# Weights this large make the loss depend on attention from the first step. cuDNN draws dropout bits
# of its own, so dropout is off unless a check asks for it.
SMALL = (
    "--tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 128 --ffn-hidden-size 256 "
    "--num-attention-heads 2 --max-position-embeddings 256 --init-method-std 0.08 "
    "--hidden-dropout 0 --attention-dropout 0 --lr 3e-4 --lr-decay-style constant"
)
LLAMA_PARTS = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights"
)
TEXT = "--data-path text_text_document --split 98,2,0"


def steps(trial: Trial) -> int:
    return 3 if trial.machine.rehearsal else 9


def batches(trial: Trial) -> str:
    """Two microbatches a step, for one rank or two."""
    micro = 1 if trial.machine.rehearsal else 2
    return (
        f"--micro-batch-size {micro} --global-batch-size {2 * micro} --train-iters {steps(trial)}"
    )


def write_text(trial: Trial, text: str | None = None) -> None:
    """The data that TEXT names: `text`, or else 200 quotations."""
    if text is None:
        text = "\n\n".join(SAMPLE_TEXT.read_text("utf-8").split("\n\n")[:200])
    (trial.folder / "text.txt").write_text(text, "utf-8")
    trial.bevatron(
        "preprocess --input text.txt --output-prefix text --tokenizer-type ByteTokenizer "
        "--append-eod"
    )


def write_retro_project(trial: Trial) -> None:
    write_text(trial)
    project = "--retro-project-dir project"
    build = f"{TEXT} --tokenizer-type ByteTokenizer --retro-gpt-chunk-length 32"
    trial.bevatron(f"retro build {project} {build}", on_cpu=True)
    query = f"--seq-length 128 --eval-iters 0 {batches(trial)}"
    trial.bevatron(f"retro query {project} {query}", on_cpu=True)


def write_pictures(trial: Trial) -> None:
    """The sets `seen` and `other`, which differ only in their pixels."""
    for name in ("seen", "other"):
        folder = trial.folder / f"{name}-files"
        folder.mkdir()
        draw = random.Random(name)
        records = []
        for number in range(12):
            pictures.save_png(pictures.draw_tiles(draw)[0], folder / f"{number}.png")
            turns = [
                {"from": "human", "value": pictures.QUESTION},
                {"from": "gpt", "value": "It is hard to say." + " Very hard." * (number % 4)},
            ]
            images = [f"{each}.png" for each in range(number, number - number % 3, -1)]
            records.append({"conversations": turns} | ({"image": images} if images else {}))
        Path(folder, "records.json").write_text(json.dumps(records))
        trial.bevatron(
            f"preprocess --input {folder.name}/records.json --image-folder {folder.name} "
            f"--output-prefix {name}"
        )


@dataclass(frozen=True)
class Model:
    flags: str
    write_data: Callable[[Trial], None] = write_text

    def plus(self, flags: str) -> "Model":
        """Of a flag that is given twice, the later counts."""
        return replace(self, flags=f"{self.flags} {flags}")

    def prepare(self, trial: Trial) -> str:
        """Writes its data, and gives the flags that train it for a few steps."""
        self.write_data(trial)
        return f"{batches(trial)} {self.flags}"


# A length that is a multiple of 128 takes cuDNN's unmasked kernels, as long runs do.
GPT = Model(f"{SMALL} {TEXT} --seq-length 128")
LLAMA = GPT.plus(
    f"{LLAMA_PARTS} --num-attention-heads 4 --group-query-attention --num-query-groups 2"
)
# With a tiny epsilon, the norm of a head whose output is nearly zero magnifies every rounding.
DELTA_NET = LLAMA.plus(
    "--experimental-attention-variant gated_delta_net --linear-attention-freq 2 "
    "--linear-num-key-heads 1 --linear-num-value-heads 2 --linear-key-head-dim 64 "
    "--linear-value-head-dim 16 --norm-epsilon 1e-3"
)
EXPERTS = LLAMA.plus(
    "--num-experts 4 --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 64 "
    "--moe-aux-loss-coeff 0.01"
)
LATENT = GPT.plus(
    f"{LLAMA_PARTS} --multi-latent-attention --q-lora-rank 48 --kv-lora-rank 32 --qk-layernorm "
    "--qk-head-dim 32 --qk-pos-emb-head-dim 16 --v-head-dim 32 --mtp-num-layers 1"
)
RETRO = Model(
    f"{SMALL} --retro-project-dir project --retro-add-retriever --retro-encoder-layers 1 "
    "--num-layers 6 --hidden-size 64 --ffn-hidden-size 64 --init-method-std 0.12 "
    "--retro-encoder-hidden-dropout 0 --retro-encoder-attention-dropout 0",
    write_retro_project,
)
VISION = Model(
    f"{SMALL} {LLAMA_PARTS} --data-path seen --sft-template plain --decoder-seq-length 256 "
    "--vision-model-type internvit --vision-num-layers 1 --vision-hidden-size 64 "
    "--vision-num-attention-heads 2 --img-h 56 --img-w 56 --patch-dim 14 --pixel-shuffle "
    "--disable-vision-class-token --use-tiling --max-num-tiles 2 --use-thumbnail --use-tile-tags",
    write_pictures,
)
