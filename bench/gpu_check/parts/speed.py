"""Tokens per second and model FLOPs utilisation, beside torch.compile; and where the time goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from runs import ratio
from shapes import Shape

from gpu_check.baseline import ALL_SHAPES, Baseline
from gpu_check.errors import CannotRunError, CheckError
from gpu_check.machine import Machine
from gpu_check.models import BF16, FP8
from gpu_check.trial import Check, Trial, Turn, find

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first that is part of a GPU's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
INITIAL_DEVIATION = 0.02  # Of the weights, in both programs.
# Mock data has 256 different tokens, so the mean of their logits in a new model strays by a 16th of
# the logits' deviation, which is at most 0.9. This is five times as much.
FIRST_LOSS_LIMIT = 0.3


@dataclass(frozen=True)
class Pace:
    rounds: int
    warm_up_steps: int
    timed_steps: int
    least_fall: float  # Of bevatron's loss.

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.timed_steps


@dataclass(frozen=True)
class Lap:
    """One contender's turn."""

    seconds: float  # Of the median step.
    losses: list[float]
    peak_mib: float


def require_first_loss(who: str, shape: Shape, losses: Sequence[float]) -> None:
    """A new model's logits are normal, which costs half their variance over a uniform guess."""
    expected = math.log(shape.vocab) + shape.hidden * INITIAL_DEVIATION**2 / 2
    if not abs(losses[0] - expected) <= FIRST_LOSS_LIMIT:
        raise CheckError(f"{who}'s first loss is {losses[0]:.3f}, and should be {expected:.3f}")


def require_learning(shape: Shape, losses: Sequence[float], least_fall: float) -> None:
    """Of bevatron, whose mock data has a pattern. The median forgives a spike."""
    require_first_loss("bevatron", shape, losses)
    fall = losses[0] - median(losses[len(losses) // 2 :])
    if not all(map(math.isfinite, losses)) or fall <= least_fall:
        raise CheckError(f"bevatron's loss must stay finite and fall by {least_fall}\n{losses}")


def require_no_learning(shape: Shape, losses: Sequence[float]) -> None:
    """Of PyTorch, whose tokens are random."""
    if not all(math.log(shape.vocab) - FIRST_LOSS_LIMIT < loss < math.inf for loss in losses):
        raise CheckError(f"PyTorch's losses are not those of random tokens\n{losses}")


@dataclass
class Race:
    """One model. The contenders have the device to themselves in turn."""

    shape_name: str
    precision: str
    pace: Pace
    baseline: Baseline | None = field(default=None, init=False)
    pytorch_first_loss: float = field(default=math.nan, init=False)
    device: str = field(default="", init=False)

    @property
    def shape(self) -> Shape:
        return ALL_SHAPES[self.shape_name]

    @property
    def flags(self) -> str:
        return f"{self.shape.flags} {self.precision} --log-interval 1"

    def compile(self, trial: Trial) -> str:
        """Runs beside the small checks, and leaves PyTorch waiting for the race."""
        baseline = Baseline(trial, self.shape_name)
        losses = baseline.train(trial, 1)["losses"]
        require_first_loss("PyTorch", self.shape, losses)
        self.baseline, self.pytorch_first_loss = baseline, losses[0]
        return f"PyTorch is ready, with {baseline.flags}; its first loss is {losses[0]:.3f}"

    def bevatron_lap(self, trial: Trial) -> Lap:
        run = trial.train(f"{self.flags} --train-iters {self.pace.steps}")
        self.device = find(r"^device: (.*)", run.output)
        peak = float(find(r"^peak tensor memory\D+([\d.]+) MiB", run.output))
        return self.lap(trial, "bevatron", run.series("step_seconds"), run.series("loss"), peak)

    def pytorch_lap(self, trial: Trial, baseline: Baseline) -> Lap:
        run = baseline.train(trial, self.pace.steps)
        peak = run.get("peak_gpu_mib", run["peak_rss_mib"])
        return self.lap(trial, "PyTorch", run["seconds"], run["losses"], peak)

    def lap(
        self, trial: Trial, who: str, seconds: list[float], losses: list[float], peak_mib: float
    ) -> Lap:
        if len(seconds) != self.pace.steps:
            raise CheckError(f"{who} took {len(seconds)} steps instead of {self.pace.steps}")
        timed = seconds[self.pace.warm_up_steps :]
        lap = Lap(median(timed), losses, peak_mib)
        trial.note(
            f"{who}: {self.describe(trial.machine, [lap])}; steps of {1e3 * min(timed):.1f} to "
            f"{1e3 * max(timed):.1f} ms; loss from {losses[0]:.3f} to {losses[-1]:.3f}"
        )
        return lap

    def describe(self, machine: Machine, laps: Sequence[Lap]) -> str:
        seconds = median(lap.seconds for lap in laps)
        tflops = self.shape.flops_per_step / seconds / 1e12
        known = (peak for name, peak in PEAKS.items() if name in self.device)
        peak = machine.peak_tflops or next(known, None)
        text = f"{1e3 * seconds:.1f} ms a step, {self.shape.tokens / seconds:,.0f} tokens/s, "
        text += f"{tflops:.3g} TFLOP/s, "
        if peak:
            text += f"MFU {tflops / peak:.1%} of bf16's {peak:g}, "
        return text + f"peak {max(lap.peak_mib for lap in laps) / 1024:.1f} GiB"

    def run(self, trial: Trial) -> str:
        """Without a baseline, whose own check then says why, bevatron runs by itself."""
        ours, theirs = [], []
        try:
            for _ in range(self.pace.rounds):
                ours.append(self.bevatron_lap(trial))
                if self.baseline:
                    theirs.append(self.pytorch_lap(trial, self.baseline))
        finally:
            if self.baseline:
                self.baseline.close()
        verdict = f"bevatron: {self.describe(trial.machine, ours)}."
        if theirs:
            times = ratio([lap.seconds for lap in theirs], [lap.seconds for lap in ours])
            verdict += f" PyTorch: {self.describe(trial.machine, theirs)}. Speed-up: {times}."
        else:
            verdict += " PyTorch did not run."
        trial.note(f"{self.shape_name} on {self.device}\n{verdict}")
        for lap in ours:
            require_learning(self.shape, lap.losses, self.pace.least_fall)
        for lap in theirs:
            require_no_learning(self.shape, lap.losses)
        if theirs and abs(ours[0].losses[0] - self.pytorch_first_loss) > FIRST_LOSS_LIMIT:
            raise CheckError(f"the first loss is far from PyTorch's {self.pytorch_first_loss:.3f}")
        return verdict

    def profile(self, trial: Trial) -> str:
        if trial.machine.rehearsal and trial.machine.device == "cuda":
            raise CannotRunError("it measures the device's limits with products too large for this")
        flags = f"{self.flags} --train-iters {self.pace.warm_up_steps + 1} --timing-log-level 2"
        table = find(r"^(time per step(?s:.*)^whole step.*)", trial.train(flags).output)
        trial.note(table)
        milliseconds = find(r"^whole step +\d+ +([\d.]+)", table)
        return f"{float(milliseconds):.1f} ms a step, with a wait after every op"


def checks(machine: Machine) -> list[Check]:
    if machine.rehearsal:
        llama, gpt, pace = "tiny-llama", "tiny-gpt", Pace(2, 1, 3, least_fall=0)
    else:
        # Just to learn which tokens occur in mock data is worth five nats.
        llama, gpt, pace = "llama-1b", "gpt2-124m", Pace(3, 5, 20, least_fall=1)
    races = {"llama": Race(llama, BF16, pace), "gpt2": Race(gpt, BF16, pace)}
    found = [Check(f"speed/{name}/compile", race.compile, 300) for name, race in races.items()]
    races["llama-fp8"] = Race(llama, FP8, replace(pace, rounds=1))
    for name, race in races.items():
        found.append(Check(f"speed/{name}/run", race.run, 120, Turn.ALONE))
        found.append(Check(f"profile/{name}", race.profile, 60, Turn.ALONE))
    return found
