"""Fixtures for the tests that compare the executable with independent libraries."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def executable():
    return Path(os.environ.get("BEVATRON", ROOT / "build" / "bevatron"))


@pytest.fixture(scope="session")
def bevatron(executable):
    """Runs a command and returns its result; a string argument may hold several words."""

    def run(*arguments, status=0):
        words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
        result = subprocess.run([executable, *words], capture_output=True, text=True, timeout=900)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
