"""Fixtures for the tests that compare the executable with independent libraries."""

import importlib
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
    """Runs a command and returns its result; a string argument may hold several words.

    The hub is not asked, unless the `variables` that are added to the environment allow it.
    """

    def run(*arguments, status=0, variables=None):
        words = [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", **(variables or {})}
        result = subprocess.run(
            [executable, *words], capture_output=True, text=True, timeout=900, env=environment
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def megatron():
    """Calls a function of megatron_core_trainer."""
    with importlib.import_module("megatron_runs").megatron_process() as call:
        yield call
