"""Tokens per second and model FLOPs utilisation in bf16, beside torch.compile."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from shapes import SHAPES

from gpu_check.machine import BUNDLE, CheckError, Machine

MODELS = {
    "cuda": {"GPT-2 124M": "gpt2-124m", "LLaMA 1.1B": "llama-1b"},
    "cpu": {"a small GPT": "S", "a small LLaMA": "short"},
}
WARM_UP_STEPS = 5
TIMED_STEPS = {"cuda": 30, "cpu": 3}

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first that is part of a GPU's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_of(machine: Machine) -> float | None:
    name = machine.gpus[0][0] if machine.device == "cuda" else ""
    return next((peak for part, peak in PEAKS.items() if part in name), None)


@dataclass
class Race:
    """One model. The contenders have the device to themselves in turn."""

    machine: Machine
    shape: str
    peak_tflops: float | None
    steps: int
    medians: dict[str, float] = field(default_factory=dict)

    def bevatron(self) -> str:
        flags = f"{SHAPES[self.shape].flags} --bf16 --device {self.machine.device}"
        steps = self.machine.train(f"{flags} --train-iters {self.steps}")
        return self.describe("bevatron", [step["step_seconds"] for step in steps])

    def pytorch(self) -> str:
        flags = f"--shape {self.shape} --device {self.machine.device} --bf16 --compile"
        output = self.machine.python(
            [str(BUNDLE / "torch_step.py"), *flags.split()], f"{self.steps}\n"
        )
        return self.describe("pytorch", json.loads(output.splitlines()[-1])["seconds"])

    def describe(self, who: str, seconds: list[float]) -> str:
        if len(seconds) != self.steps:
            raise CheckError(f"{len(seconds)} steps instead of {self.steps}")
        shape = SHAPES[self.shape]
        median = self.medians[who] = statistics.median(seconds[WARM_UP_STEPS:])
        tflops = shape.flops_per_step / median / 1e12
        text = f"{shape.tokens / median:,.0f} tokens/s, {tflops:.3g} TFLOP/s"
        if self.peak_tflops:
            text += f", MFU {tflops / self.peak_tflops:.1%} of {self.peak_tflops:g}"
        if len(self.medians) == 2:
            ratio = self.medians["pytorch"] / self.medians["bevatron"]
            text += f"; bevatron is {ratio:.2f}x as fast"
        return text


def checks(machine: Machine, peak_tflops: float | None) -> dict[str, Callable[[], str]]:
    """To run one at a time. Compiling comes last, as it is what may run out of time."""
    steps = WARM_UP_STEPS + TIMED_STEPS[machine.device]
    races = {
        name: Race(machine, shape, peak_tflops or peak_of(machine), steps)
        for name, shape in MODELS[machine.device].items()
    }
    return {f"{name}, bevatron": race.bevatron for name, race in races.items()} | {
        f"{name}, torch.compile": race.pytorch for name, race in races.items()
    }
