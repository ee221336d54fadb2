"""Published models, downloaded by name. A test whose model cannot be had is skipped."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


def download(name, *files):
    """Returns a folder with at least those files of the model that match the patterns."""
    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
