"""How far a device's results may be from the CPU's, and whether they are."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from gpu_check.errors import CheckError
from gpu_check.tensors import Tensors, read_mean_gradients
from gpu_check.trial import Training, Trial

# In fp32 only the order of sums and the last bits of exp differ. Between the CPU's own layouts,
# that comes to under a millionth in these runs.
FP32_LIMIT = 1e-4

# In a narrow type, the CPU's own distance from fp32 shows what rounding does to a run, and a device
# may be some multiple of that away from the CPU. Two independent roundings would give 1.4, and
# tensor cores round in a few more places.
TENSOR_ROUNDINGS = 4
# The CPU's distance in a few single numbers can be small by chance.
NUMBER_ROUNDINGS = 10

LOSSES, NORMS, GRADIENTS = "losses", "norms", "gradients"


def in_fp32(flags: str) -> str:
    return re.sub(r" --(bf16|fp16|loss-scale \S+|fp8-format \S+)", "", flags)


def rounding_limit(roundings: float, cpu_from_fp32: float) -> float:
    if not math.isfinite(cpu_from_fp32):
        raise CheckError("the CPU's own results are not finite, or incomplete")
    return max(FP32_LIMIT, roundings * cpu_from_fp32)


def number_distance(found: Sequence[float], expected: Sequence[float]) -> float:
    """The largest relative difference; infinite if a value is missing or not finite."""
    if not found or len(found) != len(expected) or not all(map(math.isfinite, [*found, *expected])):
        return math.inf
    return max(abs(ours / theirs - 1) for ours, theirs in zip(found, expected, strict=True))


def tensor_distance(found: Sequence[float], expected: Sequence[float]) -> float:
    """Euclidean, relative to the length of `expected`; infinite in the same cases."""
    if len(found) != len(expected):
        return math.inf
    distance = math.dist(found, expected) / max(math.hypot(*expected), 1e-30)
    return distance if math.isfinite(distance) else math.inf


def side_by_side(found: Training, expected: Training) -> str:
    return "\n".join(
        f"{key}, {which}: {run.series(key)}"
        for key in ("loss", "grad_norm")
        for which, run in (("found", found), ("expected", expected))
    )


def require_same_bits(found: Training, expected: Training, what: str) -> None:
    for key in ("loss", "grad_norm"):
        if found.series(key) != expected.series(key) or not found.records:
            raise CheckError(f"{what} does not repeat to the bit\n{side_by_side(found, expected)}")


@dataclass(frozen=True)
class Outcome:
    """Of a few steps. The gradients show a fault that is too small to move the loss, and where."""

    training: Training
    gradients: Tensors

    @staticmethod
    def train(
        trial: Trial,
        flags: str,
        *,
        on_cpu: bool = False,
        ranks: Sequence[Mapping[str, str]] = ({},),
    ) -> "Outcome":
        run = Path(mkdtemp(dir=trial.folder))
        saving = f"{flags} --save {run.name} --save-interval 1000"
        return Outcome(trial.train(saving, on_cpu=on_cpu, ranks=ranks), read_mean_gradients(run))

    def gradient_distances(self, expected: "Outcome") -> dict[str, float]:
        """A softmax ignores the keys' bias, so its gradient is nothing but rounding."""
        return {
            name: tensor_distance(self.gradients.get(name, []), values)
            for name, values in expected.gradients.items()
            if not name.endswith("key.bias")
        }

    def distances(self, expected: "Outcome") -> dict[str, float]:
        ours, theirs = self.training.series, expected.training.series
        return {
            LOSSES: number_distance(ours("loss"), theirs("loss")),
            NORMS: number_distance(ours("grad_norm"), theirs("grad_norm")),
            GRADIENTS: max(self.gradient_distances(expected).values()),
        }


@dataclass(frozen=True)
class Reference:
    """A run on the CPU, and how far another may be from it."""

    outcome: Outcome
    limits: dict[str, float]

    @staticmethod
    def train(trial: Trial, flags: str) -> "Reference":
        outcome = exact = Outcome.train(trial, flags, on_cpu=True)
        if in_fp32(flags) != flags:
            exact = Outcome.train(trial, in_fp32(flags), on_cpu=True)
        limits = {
            key: rounding_limit(TENSOR_ROUNDINGS if key == GRADIENTS else NUMBER_ROUNDINGS, own)
            for key, own in outcome.distances(exact).items()
        }
        return Reference(outcome, limits)

    def require_close(self, found: Outcome) -> str:
        distances = found.distances(self.outcome)
        verdict = "distance from the CPU: " + ", ".join(
            f"{key} {value:.1e} (limit {self.limits[key]:.1e})" for key, value in distances.items()
        )
        if all(value <= self.limits[key] for key, value in distances.items()):
            return verdict
        tensors = found.gradient_distances(self.outcome)
        lines = [verdict, side_by_side(found.training, self.outcome.training)]
        lines += [f"gradient of {name}: {value:.1e}" for name, value in tensors.items()]
        raise CheckError("\n".join(lines))

    def require_far(self, wrong: Outcome) -> str:
        """That the limits are tight enough to tell a run which is wrong on purpose."""
        distances = wrong.distances(self.outcome)
        excess = max(value / self.limits[key] for key, value in distances.items())
        if excess <= 1:
            raise CheckError(f"the limits are too wide: a wrong run uses {excess:.0%} of them")
        return f"a wrong run is {excess:,.1f} limits away"
