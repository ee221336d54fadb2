"""Child processes that write straight to their logs, so that killing them loses nothing."""

import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpu_check.errors import CheckError

EVIDENCE_LINES = 25


class Process:
    """It leads a process group, which ends with it."""

    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str], folder: Path, log: Path
    ) -> None:
        self.log = log
        settings = [f"{name}={value}" for name, value in variables.items()]
        log.write_text(f"$ {shlex.join([*settings, *command])}\n")
        with log.open("ab") as file:
            self._child = subprocess.Popen(
                command,
                env={**os.environ, **variables},
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                bufsize=0,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        return self._child.poll()

    @property
    def output(self) -> str:
        """Standard output and error so far."""
        return self.log.read_text("utf-8", errors="replace").partition("\n")[2]

    def tell(self, line: str) -> None:
        assert self._child.stdin is not None
        with suppress(BrokenPipeError):  # Whoever waits for the answer sees why it has gone.
            self._child.stdin.write(f"{line}\n".encode())

    def kill(self) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A hung driver can hold it for ever.
                self._child.wait(10)

    def ending(self) -> str:
        status = self.status or 0
        how = f"exit status {status}" if status >= 0 else str(signal.strsignal(-status))
        error = re.search(r"^error: (.*)", self.output, re.MULTILINE)
        return f"{how}: {error[1][:300]}" if error else how

    def evidence(self) -> str:
        lines = self.output.splitlines()
        failures = [line for line in lines[:-EVIDENCE_LINES] if "FAILED" in line]
        shown = failures[:EVIDENCE_LINES] + lines[-EVIDENCE_LINES:]
        return "\n".join([f"From {self.log.name}:", *shown])


class Processes:
    """All that a run has started, from any thread."""

    def __init__(self) -> None:
        self._started: list[Process] = []
        self._lock = threading.Lock()
        self.closed = False

    def start(
        self, command: Sequence[str], variables: Mapping[str, str], folder: Path, log: Path
    ) -> Process:
        with self._lock:
            if self.closed:
                raise CheckError("the run was stopped")
            self._started.append(Process(command, variables, folder, log))
            return self._started[-1]

    def close(self) -> None:
        """Kills them, and starts no more."""
        with self._lock:
            self.closed = True
        for process in self._started:
            process.kill()
