"""Has transformers run a model on records, and fails unless all its answers are theirs."""

import json
import sys
from pathlib import Path

from transformers import pipeline

if len(sys.argv) != 3:
    sys.exit("usage: ask_transformers.py MODEL_FOLDER RECORDS.jsonl")
chat = pipeline("text-generation", sys.argv[1])
records = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]
right = 0
for record in records:
    question = [{"role": "user", "content": record["instruction"]}]
    (reply,) = chat(question, max_new_tokens=40, do_sample=False)
    answer = reply["generated_text"][-1]["content"]
    right += answer == record["output"]
    print(f"{record['instruction']:52} {answer}")
print(f"{right} of {len(records)} answers are exactly right")
sys.exit(right < len(records))
