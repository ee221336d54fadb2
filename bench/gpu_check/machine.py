"""The machine under test, and running programs on it against a deadline."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent
PROGRAM = str(BUNDLE / "bin" / "bevatron")

Steps = list[dict[str, float]]  # The lines of a metrics file.

DESCRIBE_GPUS = """
import json, torch
gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
print(json.dumps([torch.__version__, [[gpu.name, gpu.major] for gpu in gpus]]))
"""


class CheckError(Exception):
    """A check that failed. The first line is the verdict, and the rest is evidence."""


class CannotRunError(Exception):
    """A check that this machine cannot make."""


def library_path() -> str:
    """The bundle's libraries, the user's, and then the CUDA libraries that came with PyTorch."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    folders = [str(BUNDLE / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    folders += [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return ":".join(folder for folder in folders if folder)


@dataclass
class Machine:
    device: str
    folder: Path  # For the files of the runs.
    deadline: float  # Of time.monotonic().
    torch_version: str = "not found"
    gpus: list[tuple[str, int]] = field(default_factory=list)  # Name and compute capability.

    def survey(self) -> str:
        self.torch_version, self.gpus = json.loads(self.python(["-c", DESCRIBE_GPUS]))
        names = ", ".join(name for name, _ in self.gpus) or "no GPU"
        if self.device == "cuda" and not self.gpus:
            raise CheckError("PyTorch finds no GPU; --device cpu rehearses the checks without one")
        version = " ".join(self.bevatron("--version").replace("\n", "; ").split())
        return f"{version} PyTorch {self.torch_version}; {names}"

    def run(self, command: Sequence[str], variables: Mapping[str, str], text: str = "") -> str:
        """The standard output of a command that succeeds in time, given `text` as its input."""
        try:
            done = subprocess.run(
                command,
                input=text,
                env={**os.environ, **variables},
                cwd=self.folder,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(self.deadline - time.monotonic(), 0),
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise CheckError(f"ran out of time (see --minutes)\n{shlex.join(command)}") from None
        if done.returncode != 0:
            evidence = f"{shlex.join(command)}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
            raise CheckError(f"exit status {done.returncode}\n{evidence}")
        return done.stdout

    def python(self, arguments: Sequence[str], text: str = "") -> str:
        return self.run([sys.executable, "-B", *arguments], {}, text)

    def bevatron(self, words: str, *, under: Sequence[str] = (), simulated: bool = False) -> str:
        variables = {
            "LD_LIBRARY_PATH": library_path(),
            "BEVATRON_SIMULATED_DEVICE": "1" if simulated else "",
        }
        return self.run([*under, PROGRAM, *words.split()], variables)

    def train(self, flags: str, *, simulated: bool = False) -> Steps:
        with tempfile.TemporaryDirectory(dir=self.folder) as own:
            metrics = Path(own, "metrics.jsonl")
            command = f"train --eval-iters 0 --metrics-file {metrics.relative_to(self.folder)}"
            self.bevatron(f"{command} {flags}", simulated=simulated)
            return [json.loads(line) for line in metrics.read_text().splitlines()]

    def train_on_device(self, flags: str) -> Steps:
        """A rehearsal takes the simulated device, so that streams and host staging are in play."""
        return self.train(f"{flags} --device {self.device}", simulated=self.device == "cpu")
