"""What tests need from outside the repository. Without it they are skipped, or in CI they fail."""

import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def do_without(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def download(name, *files):
    """Returns a folder with at least those files of the model that match the patterns."""
    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except OSError as error:
        do_without(f"cannot download {name}: {error}")


def shared(relative):
    """Returns a path in the folder of reference material beside the repository."""
    path = Path(__file__).resolve().parents[3] / "shared" / relative
    if not path.exists():
        do_without(f"needs ../shared/{relative}")
    return path
