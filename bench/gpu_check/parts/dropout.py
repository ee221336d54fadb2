"""The dropout in cuDNN's attention, whose bits are its own."""

from statistics import mean

from gpu_check.errors import CheckError
from gpu_check.models import BF16, GPT
from gpu_check.trial import Check, Trial

RATE = 0.8
# Of the CPU's effect. Another seed moves that by up to 15%, and a rate of 0.6 or 0.9 by 45%.
LIMIT = 0.3


def has_the_effect_of_the_cpus(trial: Trial) -> str:
    """Whatever the bits, heavy dropout lowers the gradient norm of a new model by a fifth."""
    flags = GPT.plus(f"{BF16} --lr 1e-12").prepare(trial)

    def norm(rate: float, *, on_cpu: bool) -> float:
        run = trial.train(f"{flags} --attention-dropout {rate}", on_cpu=on_cpu)
        return mean(run.series("grad_norm"))

    without = norm(0, on_cpu=True)
    expected = norm(RATE, on_cpu=True) / without - 1
    found = norm(RATE, on_cpu=False) / without - 1
    verdict = f"it changes the gradient norm by {found:+.1%}, and the CPU's by {expected:+.1%}"
    if not abs(found / expected - 1) <= LIMIT:
        raise CheckError(f"{verdict}; they may differ by {LIMIT:.0%} of that")
    return verdict


CHECKS = [Check("dropout/attention", has_the_effect_of_the_cpus)]
