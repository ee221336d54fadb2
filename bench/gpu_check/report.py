"""The report, whose file is rewritten at every change."""

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


@dataclass
class Row:
    outcome: str = "waiting"
    summary: str = ""
    seconds: float | None = None
    evidence: list[str] = field(default_factory=list)


class Report:
    """Any thread may add to it."""

    def __init__(self, file: Path, title: str, names: Iterable[str]) -> None:
        self.file = file
        self.logs = file.absolute().with_name(f"{file.stem}-logs")
        self._title = title
        self._verdict = "Unfinished."
        self._rows = {name: Row() for name in names}
        self._lock = threading.Lock()
        self._write()

    def begin(self, name: str) -> None:
        with self._lock:
            self._rows[name].outcome = "running"
            self._write()

    def note(self, name: str, evidence: str) -> None:
        with self._lock:
            self._rows[name].evidence.append(evidence.rstrip())
            self._write()

    def end(self, name: str, outcome: str, summary: str, seconds: float) -> None:
        with self._lock:
            row = self._rows[name]
            row.outcome, row.summary, row.seconds = outcome, summary, seconds
            self._write()
            print(f"{outcome:<8}{name} ({seconds:.0f} s): {summary}", flush=True)

    def conclude(self, seconds: float) -> bool:
        """Whether every check has ended, and none has failed."""
        with self._lock:
            counts = Counter(row.outcome for row in self._rows.values())
            left = len(self._rows) - counts[PASSED] - counts[FAILED] - counts[NOT_RUN]
            self._verdict = (
                f"{counts[PASSED]} passed, {counts[FAILED]} failed and {counts[NOT_RUN]} not run, "
                f"in {seconds:.0f} s."
            )
            if left > 0:
                self._verdict += f" The run ended before the other {left}."
            self._write()
        print(f"{self._verdict} The report is {self.file}", flush=True)
        return counts[FAILED] + left == 0

    def _write(self) -> None:
        lines = [f"# {self._title}", "", self._verdict]
        lines += [f"Every command's log is in `{self.logs.name}`, under its check's name.", ""]
        lines += ["| Check | Outcome | Result | Seconds |", "|---|---|---|---|"]
        for name, row in self._rows.items():
            summary = row.summary.replace("|", r"\|")
            seconds = "" if row.seconds is None else f"{row.seconds:.0f}"
            lines.append(f"| {name} | {row.outcome} | {summary} | {seconds} |")
        for name, row in self._rows.items():
            if row.evidence:
                lines += ["", f"## {name}", "", "````", *row.evidence, "````"]
        draft = self.file.with_name(f".{self.file.name}.draft")
        draft.write_text("\n".join(lines) + "\n", "utf-8")
        draft.replace(self.file)
