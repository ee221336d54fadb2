"""How far a device's results may be from the CPU's, and whether they are."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_check.errors import CheckError
from gpu_check.trial import Training, Trial

# In fp32 only the order of sums and the last bits of exp differ. Between the CPU's own layouts that
# comes to about 1e-6 in these runs.
FP32_LIMIT = 1e-4
# In a narrow type, the CPU's own distance from fp32 shows what rounding does to a run. A GPU rounds
# in a few more places, and the largest of a few errors varies, so it gets a multiple of that. In
# fp8 most of the distance comes from casts that both devices make alike.
ROUNDINGS_IN_16_BITS = 10
ROUNDINGS_IN_FP8 = 3

NAMES = {"loss": "losses", "grad_norm": "gradient norms"}


def in_fp32(flags: str) -> str:
    return re.sub(r" --(bf16|fp16|loss-scale \S+|fp8-format \S+)", "", flags)


def rounding_limit(flags: str, cpu_from_fp32: float) -> float:
    roundings = ROUNDINGS_IN_FP8 if "--fp8" in flags else ROUNDINGS_IN_16_BITS
    if not math.isfinite(cpu_from_fp32):
        raise CheckError("the CPU's own results are not finite, or incomplete")
    return max(FP32_LIMIT, roundings * cpu_from_fp32)


def distance(found: Sequence[float], expected: Sequence[float]) -> float:
    """The largest relative difference; infinite if a value is missing or not finite."""
    if not found or len(found) != len(expected) or not all(map(math.isfinite, [*found, *expected])):
        return math.inf
    return max(abs(ours / theirs - 1) for ours, theirs in zip(found, expected, strict=True))


def distances(found: Training, expected: Training) -> dict[str, float]:
    return {key: distance(found.series(key), expected.series(key)) for key in NAMES}


def side_by_side(found: Training, expected: Training) -> str:
    return "\n".join(
        f"{key}, {which}: {run.series(key)}"
        for key in NAMES
        for which, run in (("found", found), ("expected", expected))
    )


def require_same_bits(found: Training, expected: Training, what: str) -> None:
    if worst := max(distances(found, expected).values()):
        raise CheckError(f"{what} differs by up to {worst:.1e}\n{side_by_side(found, expected)}")


@dataclass(frozen=True)
class Reference:
    """A run on the CPU, and how far another may be from it."""

    run: Training
    limits: dict[str, float]

    @staticmethod
    def train(trial: Trial, flags: str) -> "Reference":
        run = trial.train(flags, on_cpu=True)
        exact = run if in_fp32(flags) == flags else trial.train(in_fp32(flags), on_cpu=True)
        own = distances(run, exact)
        return Reference(run, {key: rounding_limit(flags, own[key]) for key in NAMES})

    def excess(self, found: Training) -> float:
        """The largest difference, in units of its limit."""
        return max(value / self.limits[key] for key, value in distances(found, self.run).items())

    def require_close(self, found: Training) -> str:
        verdict = "from the CPU's, " + " and ".join(
            f"{NAMES[key]} differ by {value:.1e} (limit {self.limits[key]:.1e})"
            for key, value in distances(found, self.run).items()
        )
        if self.excess(found) > 1:
            raise CheckError(f"{verdict}\n{side_by_side(found, self.run)}")
        return verdict

    def require_far(self, control: Training) -> str:
        """That the limits are tight enough to tell `control`, a run that is wrong on purpose."""
        excess = self.excess(control)
        if excess <= 1:
            raise CheckError(f"the limits are too wide: a wrong run uses {excess:.0%} of them")
        return f"a wrong run is {excess:,.1f} limits away"
