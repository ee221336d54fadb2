"""Runs checks, each in a folder of its own and against its own time limit."""

import shutil
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpu_check.errors import CannotRunError, CheckError
from gpu_check.machine import Machine
from gpu_check.processes import Processes
from gpu_check.report import FAILED, NOT_RUN, PASSED, Report
from gpu_check.trial import Check, Trial, Turn


def judge(check: Check, trial: Trial) -> tuple[str, str]:
    """The outcome, and a line about it with any evidence after it."""
    try:
        outcome, text = PASSED, check.run(trial)
    except CannotRunError as reason:
        outcome, text = NOT_RUN, str(reason)
    except CheckError as error:
        outcome, text = FAILED, str(error)
    except Exception as error:  # A fault in one check must not cost the others their turn.
        outcome, text = FAILED, f"the check broke: {error!r}\n{traceback.format_exc()}"
    # A warning is judged last, so that the check's figures are reported all the same.
    for warning in trial.warnings:
        trial.note(f"warning: {warning}")
    if trial.warnings and outcome != FAILED:
        return FAILED, f"warning: {trial.warnings[0]}. Apart from that: {text}"
    return outcome, text


@dataclass
class Runner:
    machine: Machine
    report: Report
    folder: Path
    deadline: float  # Of time.monotonic().
    processes: Processes = field(default_factory=Processes)

    def attempt(self, check: Check) -> bool:
        """Whether it passed. After the deadline it is left waiting."""
        start = time.monotonic()
        if start > self.deadline or self.processes.closed:
            return False
        self.report.begin(check.name)
        folder, logs = self.folder / check.name, self.report.logs / check.name
        shutil.rmtree(logs, ignore_errors=True)  # Those of an earlier run.
        logs.mkdir(parents=True)
        folder.mkdir(parents=True)
        deadline = min(start + check.seconds * self.machine.patience, self.deadline)
        note = partial(self.report.note, check.name)
        trial = Trial(self.machine, self.processes, folder, logs, deadline, note)
        outcome, text = judge(check, trial)
        summary, _, evidence = text.partition("\n")
        if evidence:
            note(evidence)
        self.report.end(check.name, outcome, summary, time.monotonic() - start)
        return outcome == PASSED

    def attempt_all(self, pool: ThreadPoolExecutor, checks: Sequence[Check]) -> bool:
        """Waits in short spells, since Python may not notice a signal during a wait without end."""
        attempts = [pool.submit(self.attempt, check) for check in checks]
        while wait(attempts, timeout=0.1).not_done:
            pass
        return all(attempt.result() for attempt in attempts)

    def run(self, survey: Check, checks: Sequence[Check], jobs: int) -> None:
        """Leaves no process behind, even if it is interrupted."""
        with ThreadPoolExecutor(jobs) as pool:
            try:
                if not self.attempt_all(pool, [survey]):
                    return
                for turn in Turn:
                    due = [check for check in checks if check.turn == turn]
                    for batch in [[check] for check in due] if turn == Turn.ALONE else [due]:
                        self.attempt_all(pool, batch)
            finally:
                self.processes.close()
