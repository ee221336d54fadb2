"""What the chat tests share: trl's templates, tiny tokenizers, and the rows of `batches`."""

import importlib.util
import json
import re
import subprocess
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from torch.utils.data import DistributedSampler
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
SENTENCES = ["The ship sails north, and the tide turns at noon.\n\n", "assistant user system tool"]


def published(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def markers_of_all_templates():
    sources = "".join(path.read_text() for path in TEMPLATES.glob("*.jinja"))
    return sorted(set(re.findall(r"</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]", sources)))


def save_tokenizer(folder, markers=(), merges=0, template=None):
    """A tokenizer of bytes, with so many merges, and a token for each marker."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(SENTENCES * 2, 256 + merges, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer,
        bos_token="<BOS>",
        eos_token="<EOS>",
        chat_template=template,
    )
    tokenizer.add_tokens(list(markers), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def run_batches(executable, records, *flags):
    """Returns the ids and mask of each record, in their order, and the messages. On an error, the
    rows are None."""
    fixed = "batches --json --train-data - --epochs 1 --keep-last --micro-batch-size 256"
    result = subprocess.run(
        [executable, *fixed.split(), "--seq-length", "30000", *map(str, flags)],
        input="".join(json.dumps(record) + "\n" for record in records),
        capture_output=True,
        text=True,
        timeout=300,
    )
    if result.returncode != 0:
        assert result.returncode in (1, 2), result.stderr
        assert "internal error" not in result.stderr
        return None, result.stderr
    batch = json.loads(result.stdout)
    columns = zip(batch["tokens"], batch["labels"], batch["loss_mask"], strict=True)
    rows = [(tokens[:1] + labels, [0, *map(int, mask)]) for tokens, labels, mask in columns]
    return in_file_order(rows), result.stderr


def in_file_order(rows):
    order = DistributedSampler(rows, num_replicas=1, rank=0, seed=1234)
    return [row for _, row in sorted(zip(order, rows, strict=True))]


def learned_pieces(tokenizer, ids, mask):
    runs = re.finditer("1+", "".join(map(str, mask)))
    return [tokenizer.decode(ids[run.start() : run.end()]) for run in runs]
