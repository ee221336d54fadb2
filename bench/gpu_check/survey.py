"""The check that comes before all others: whether the program starts, and finds a GPU."""

import importlib.metadata
import os
import re
import shutil

from gpu_check.errors import CheckError
from gpu_check.trial import Check, Trial


def survey(trial: Trial) -> str:
    machine = trial.machine
    version = trial.bevatron("--version")
    trial.note(version)
    packages = (f"{each.name} {each.version}" for each in importlib.metadata.distributions())
    trial.note(
        ", ".join(sorted(filter(re.compile(r"torch |nvidia-(cublas|cudnn|nccl)").match, packages)))
    )
    if not machine.rehearsal and (tool := shutil.which("nvidia-smi")):
        listing = trial.start("nvidia-smi", [tool], {})
        trial.wait([listing], lambda: listing.status is not None)
        trial.note(listing.output)
    found = re.search(r"GPUs found: (\d+)", version)
    machine.gpus = int(found[1]) if found else 0
    if machine.device == "cuda" and machine.gpus == 0:
        raise CheckError("bevatron finds no GPU; --device cpu rehearses the checks without one")
    return f"GPUs: {machine.gpus}; cores: {len(os.sched_getaffinity(0))}"


SURVEY = Check("machine", survey)
