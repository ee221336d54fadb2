"""One check, and what it runs its commands with."""

import json
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from gpu_check.errors import CannotRunError, CheckError
from gpu_check.machine import PROGRAM, Machine, library_path
from gpu_check.processes import Process, Processes

# Parts of the warnings that say nothing against a device. Any other warning fails its check.
HARMLESS = ("bf16 units stay idle", "is still waiting for")
NO_FP8_UNITS = "this GPU has no fp8 units"
# Only for a check that runs in fp32.
COMPOSED_IN_FP32 = "cuDNN fuses it only under --bf16 or --fp16"


class Turn(IntEnum):
    FIRST = 0  # Side by side.
    ALONE = 1  # With the machine to itself.
    LAST = 2  # Side by side: slow checks, which must not cost the others their time.


@dataclass(frozen=True)
class Check:
    name: str  # PART/CASE, as --only takes it.
    run: Callable[["Trial"], str]  # Gives a line for the report, or raises.
    seconds: float = 150
    turn: Turn = Turn.FIRST


@dataclass(frozen=True)
class Training:
    output: str
    records: list[dict[str, Any]]  # The lines of its metrics file.

    def series(self, key: str) -> list[float]:
        """A value that is not finite is NaN."""
        values = [record[key] for record in self.records if key in record]
        return [float("nan") if value is None else value for value in values]


def find(pattern: str, output: str) -> str:
    """The first group of the first match, which must exist."""
    match = re.search(pattern, output, re.MULTILINE)
    if match is None:
        raise CheckError(f"the output has nothing like {pattern!r}\n{output[-2000:]}")
    return match[1]


@dataclass
class Trial:
    """A run of a check. Its commands run on the device under test, unless `on_cpu`."""

    machine: Machine
    processes: Processes
    folder: Path  # The commands' working folder, which is not kept.
    logs: Path
    deadline: float  # Of time.monotonic().
    note: Callable[[str], None]  # Puts evidence into the report at once.
    warnings: list[str] = field(default_factory=list)  # Of the device, other than those expected.
    _files: int = 0

    def new_log(self, name: str) -> Path:
        self._files += 1
        return self.logs / f"{self._files:02}-{name}"

    def start(self, name: str, command: Sequence[str], variables: Mapping[str, str]) -> Process:
        return self.processes.start(command, variables, self.folder, self.new_log(f"{name}.log"))

    def wait(self, processes: Sequence[Process], done: Callable[[], bool] | None = None) -> None:
        """Until `done`, or else until all have succeeded. A failure or the deadline kills all."""
        while True:
            statuses = [process.status for process in processes]
            if done() if done else all(status == 0 for status in statuses):
                return
            if self.processes.closed:
                verdict = "the run was stopped"
            elif any(statuses) or None not in statuses:
                verdict = max(processes, key=lambda process: bool(process.status)).ending()
            elif time.monotonic() > self.deadline:
                verdict = "ran out of time (see --patience and --minutes)"
            else:
                time.sleep(0.02)
                continue
            for process in processes:
                process.kill()
            raise CheckError("\n".join([verdict, *(process.evidence() for process in processes)]))

    def bevatron(
        self,
        words: str,
        *,
        on_cpu: bool = False,
        under: Sequence[str] = (),
        ranks: Sequence[Mapping[str, str]] = ({},),
        expected: Sequence[str] = (),
    ) -> str:
        """The first rank's output. Each of `ranks` is a process, with its variables. `expected`
        has parts of the warnings that this command may give."""
        arguments = shlex.split(words)
        device = "cpu" if on_cpu else self.machine.device
        if arguments[0] not in ("--version", "preprocess"):
            arguments += ["--device", device, "--threads", "1"]
        variables = {"LD_LIBRARY_PATH": library_path(), "NCCL_SOCKET_IFNAME": "lo"}
        # The simulated device brings streams and host staging into a rehearsal on the CPU.
        variables["BEVATRON_SIMULATED_DEVICE"] = "1" if device == "cpu" and not on_cpu else ""
        name = arguments[0].strip("-") + ("-on-cpu" if on_cpu else "")
        command = [*under, PROGRAM, *arguments]
        processes = [self.start(name, command, {**variables, **own}) for own in ranks]
        try:
            self.wait(processes)
        finally:
            if not on_cpu:
                self._collect_warnings(processes, expected)
        return processes[0].output

    def _collect_warnings(self, processes: Sequence[Process], expected: Sequence[str]) -> None:
        for process in processes:
            for warning in re.findall(r"^warning: (.*)", process.output, re.MULTILINE):
                if not any(part in warning for part in (*HARMLESS, *expected, *self.warnings)):
                    self.warnings.append(warning)

    def compute(
        self,
        words: str,
        *,
        on_cpu: bool = False,
        under: Sequence[str] = (),
        ranks: Sequence[Mapping[str, str]] = ({},),
    ) -> str:
        """The output of a command that runs a model, in the precision that `words` ask for."""
        narrow = "--bf16" in words or "--fp16" in words
        expected = [NO_FP8_UNITS] if narrow else [COMPOSED_IN_FP32]
        output = self.bevatron(words, on_cpu=on_cpu, under=under, ranks=ranks, expected=expected)
        if NO_FP8_UNITS in output:
            raise CannotRunError(NO_FP8_UNITS)
        return output

    def train(
        self,
        flags: str,
        *,
        on_cpu: bool = False,
        under: Sequence[str] = (),
        ranks: Sequence[Mapping[str, str]] = ({},),
    ) -> Training:
        metrics = self.new_log("metrics.jsonl")
        words = f"train --eval-iters 0 {flags} --metrics-file {shlex.quote(str(metrics))}"
        output = self.compute(words, on_cpu=on_cpu, under=under, ranks=ranks)
        return Training(output, [json.loads(line) for line in metrics.read_text().splitlines()])

    def ask(self, words: str, *, on_cpu: bool = False) -> dict[str, Any]:
        """The answer of `eval` or `generate`."""
        output = self.compute(f"{words} --json", on_cpu=on_cpu)
        return dict(json.loads(find(r"^(\{.*\})$", output)))
