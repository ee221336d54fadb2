"""A PyTorch process that compiles once and then trains on request. As a program, this file is
torch_step.py with the rehearsal's shapes added."""

import json
import re
import shlex
import sys
from typing import Any

from shapes import SHAPES, Shape

from gpu_check.trial import Trial

ALL_SHAPES = SHAPES | {
    "tiny-gpt": Shape("gpt", 1, 64, 128, heads=2, kv_heads=2, seq=128, batch=2, vocab=1024),
    "tiny-llama": Shape("llama", 1, 64, 128, heads=2, kv_heads=1, seq=128, batch=2, vocab=1024),
}


class Baseline:
    def __init__(self, trial: Trial, shape_name: str) -> None:
        # On a CPU, compiling would be most of a rehearsal.
        device = "--device cpu" if trial.machine.rehearsal else "--device cuda --compile"
        self.flags = f"{device} --bf16 {trial.machine.torch_flags}".strip()
        command = [sys.executable, "-B", "-m", "gpu_check.baseline", "--shape", shape_name]
        self._process = trial.start("pytorch", command + shlex.split(self.flags), {})

    def _answers(self) -> list[str]:
        return re.findall(r'(\{"seconds".*\})\n', self._process.output)

    def train(self, trial: Trial, steps: int) -> dict[str, Any]:
        before = len(self._answers())
        self._process.tell(str(steps))
        trial.wait([self._process], lambda: len(self._answers()) > before)
        return dict(json.loads(self._answers()[-1]))

    def close(self) -> None:
        self._process.kill()


if __name__ == "__main__":
    import torch_step

    SHAPES.update(ALL_SHAPES)
    torch_step.main()
