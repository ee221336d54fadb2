"""Megatron's files for each rank, where a pipeline layout has parted the model's end."""

import argparse
import re

import pytest
import torch
from checkpoint_support import assert_same_tensors, convert, read_native
from megatron_files import rank_file
from megatron_runs import LLAMA, UNPADDED

RUN = """--mtp-num-layers 1 --mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1
--lr 0.1 --eval-iters 0 --save-interval 1 --no-save-optim"""


def stage_of(whole, stages, number):
    """What Megatron's GPTModel holds there. The final norm goes with the last layer."""
    letters, first = stages[number], "".join(stages[:number]).count("t")
    last = first + letters.count("t")
    holds = {
        "embedding": "E" in letters or "m" in letters,
        "decoder": first < last == 2,
        "mtp": "m" in letters,
        "output_layer": "L" in letters,
    }
    part = {}
    for name, value in whole.items():
        if layer := re.match(r"decoder\.layers\.(\d+)(.*)", name):
            if first <= int(layer[1]) < last:
                part[f"decoder.layers.{int(layer[1]) - first}{layer[2]}"] = value
        elif holds[name.split(".")[0]]:
            part[name] = value
    return part


@pytest.mark.parametrize(("layout", "ranks"), [("E|t||t|m|L", 3), ("Et|t|mL", 3)])
def test_stages_join_to_the_whole_model(bevatron, tmp_path, layout, ranks):
    bevatron("train", LLAMA, RUN, "--save", tmp_path / "run")
    export = convert(bevatron, tmp_path / "run", tmp_path / "whole", "megatron", UNPADDED)
    with torch.serialization.safe_globals([argparse.Namespace]):
        state = torch.load(next(export.glob("*/*/model_optim_rng.pt")), weights_only=True)
    whole, stages = state.pop("model"), layout.split("|")
    state["args"].pipeline_model_parallel_size = ranks
    state["args"].pipeline_model_parallel_layout = layout
    for rank in range(ranks):
        chunks = [stage_of(whole, stages, number) for number in range(rank, len(stages), ranks)]
        models = {f"model{n}" if len(chunks) > 1 else "model": c for n, c in enumerate(chunks)}
        file = rank_file(tmp_path / "staged", rank=0, stage=rank, pp=ranks, iteration="release")
        file.parent.mkdir(parents=True)
        torch.save(state | models, file)
    (tmp_path / "staged" / "latest_checkpointed_iteration.txt").write_text("release")

    def weights(name):
        return read_native(convert(bevatron, tmp_path / name, tmp_path / f"{name}.out", "native"))[
            1
        ]

    assert_same_tensors(weights("staged"), weights("whole"))
