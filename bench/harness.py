"""lm-evaluation-harness's own definitions of four tasks, on records from local files."""

import logging
from pathlib import Path
from typing import Any

import lm_eval
import yaml
from lm_eval.tasks import TaskManager

DEFINITIONS = {
    "HellaSwag": "hellaswag/hellaswag.yaml",
    "ARC": "arc/arc_easy.yaml",
    "MMLU": "mmlu/default/mmlu_anatomy.yaml",  # Its prompt names that subject.
    "LAMBADA": "lambada/lambada_openai.yaml",
}


def evaluate(model: Any, files: dict[str, Path], scratch: Path, limit: int | None = None) -> Any:
    """`files` has JSON lines by their layout. The result has each under that name."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    for layout, file in files.items():
        task: dict[str, Any] = {
            "include": str(Path(lm_eval.__file__).with_name("tasks") / DEFINITIONS[layout]),
            "task": layout,
            "tag": [],
            "dataset_path": "json",
            "dataset_name": None,
            "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(scratch)},
            "test_split": "test",
            **dict.fromkeys(["training_split", "validation_split", "fewshot_split"]),
        }
        (scratch / f"{layout}.yaml").write_text(yaml.safe_dump(task))
    manager = TaskManager(include_path=str(scratch), include_defaults=False)
    return lm_eval.simple_evaluate(
        model, tasks=list(files), task_manager=manager, limit=limit, bootstrap_iters=10
    )
