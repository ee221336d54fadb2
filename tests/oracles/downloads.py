"""What tests need from outside the repository. Without it they are skipped, or in CI they fail."""

import os
from fnmatch import fnmatch
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, list_repo_files


def do_without(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def download(name, *files):
    """Returns a folder with at least those files of the model that match the patterns."""
    try:
        # File by file, since a mirror may list only branches, and snapshot_download lists a commit.
        wanted = [path for path in list_repo_files(name) if any(fnmatch(path, p) for p in files)]
        paths = [hf_hub_download(name, path) for path in wanted]
        return Path(paths[0].removesuffix(wanted[0]))
    except OSError as error:
        do_without(f"cannot download {name}: {error}")


def shared(relative):
    """Returns a path in the folder of reference material beside the repository."""
    path = Path(__file__).resolve().parents[3] / "shared" / relative
    if not path.exists():
        do_without(f"needs ../shared/{relative}")
    return path
