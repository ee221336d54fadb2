"""The machine under test, and what the user has asked of it."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent.parent
PROGRAM = str(BUNDLE / "bin" / "bevatron")
SAMPLE_TEXT = BUNDLE / "fortunes.txt"


@dataclass
class Machine:
    device: str  # bevatron's.
    rehearsal: bool  # Small sizes, and PyTorch on the CPU.
    text: Path
    torch_flags: str
    peak_tflops: float | None
    patience: float  # Multiplies every check's time limit.
    gpus: int = 0  # The survey counts them.


def library_path() -> str:
    """The bundle's libraries, the user's, and then the CUDA libraries that came with PyTorch."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    folders = [str(BUNDLE / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    folders += [str(folder) for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    return ":".join(folder for folder in folders if folder)
