"""`eval --task`, and lm-eval through `serve`, give the scores of lm-eval's transformers backend."""

import importlib.util
import json
import random
from pathlib import Path

import datasets
import pandas
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from serve_support import save_model, serving

HARNESS = importlib.util.spec_from_file_location(
    "harness", Path(__file__).parents[2] / "bench" / "harness.py"
)
harness = importlib.util.module_from_spec(HARNESS)
HARNESS.loader.exec_module(harness)

PIECES = ["the ship", "tide", "North,", "ǆ ΣΑΣ", "é北", "[step]", "[title]", "[a\nb]", " ", "1.50"]
METRICS = ["acc", "acc_norm", "perplexity", "acc_stderr", "acc_norm_stderr"]


def make_records(model, tokenizer):
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(PIECES, k=draw.randint(1, most)))

    def with_likeliest_word(text):
        """None unless the model's next token is a word."""
        with torch.no_grad():
            best = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].argmax()
        word = tokenizer.decode(best)
        return text + word if word.startswith(" ") and word.strip() else None

    def arc(labels):
        choices = {"text": [words(3) for _ in labels], "label": list(labels)}
        return {"question": words(8), "choices": choices, "answerKey": draw.choice(labels)}

    guessed = filter(None, (with_likeliest_word(words(6)) for _ in range(500)))
    texts = [next(guessed), next(guessed), "word", "ends in a space ", "two  spaces", "<BOS>a b"]
    return {
        "HellaSwag": [
            {
                "activity_label": words(2),
                "ctx_a": words(8),
                "ctx_b": draw.choice(["", words(3)]),
                "endings": [words(3) + draw.choice(["a", "a [b]"]) for _ in range(4)],
                "label": str(draw.randrange(4)),
            }
            for _ in range(16)
        ],
        "ARC": [arc(draw.choice(["ABC", "1234", "ABCDE"])) for _ in range(16)],
        "MMLU": [
            {
                "question": words(4),
                "choices": [words(1) for _ in range(4)],
                "answer": draw.randrange(4),
                "subject": "anatomy",
            }
            for _ in range(8)
        ],
        "LAMBADA": [{"text": text} for text in texts + [f"{words(30)} noon" for _ in range(8)]],
    }


def write_tasks(folder, records):
    for layout, rows in records.items():
        (folder / f"{layout}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {layout: folder / f"{layout}.jsonl" for layout in records}


def scores_of(result, layout):
    """As `eval --json --per-record` prints them."""
    known = result["results"][layout]
    scores = {name: known[f"{name},none"] for name in METRICS if f"{name},none" in known}
    samples = sorted(result["samples"][layout], key=lambda sample: sample["doc_id"])
    likelihoods = [[score for score, _ in sample["filtered_resps"]] for sample in samples]
    return scores | {"log_likelihoods": likelihoods}


def assert_same_scores(actual, expected):
    for name, value in expected.items():
        if name == "log_likelihoods":
            assert sum(actual[name], []) == pytest.approx(sum(value, []), rel=1e-5, abs=1e-4)
        else:
            assert actual[name] == pytest.approx(value, rel=1e-4), name


def evaluated(bevatron, folder, files):
    lines = bevatron("eval --json --per-record --threads 1 --load", folder, "--task", *files).stdout
    return [json.loads(line) for line in lines.splitlines()]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize(("context", "adds_start"), [(512, False), (48, True)])
def test_scores_are_lm_evals(bevatron, executable, tmp_path, context, adds_start):
    """With the short context, many records lose their start."""
    folder = tmp_path / "model"
    records = make_records(*save_model(folder, context, adds_start))
    files = write_tasks(tmp_path, records)
    result = harness.evaluate(HFLM(str(folder), device="cpu", batch_size=8), files, tmp_path)
    assert 0 < result["results"]["LAMBADA"]["acc,none"] < 1
    ours = dict(zip(files, evaluated(bevatron, folder, files.values()), strict=True))
    for layout, scores in ours.items():
        assert scores["layout"] == layout
        assert_same_scores(scores, scores_of(result, layout))
    if adds_start:  # lm-eval's client cuts a long record one token shorter than its backend does.
        return

    with serving(executable, folder) as url:
        client = LocalCompletionsAPI(f"{url}/completions", model=str(folder), batch_size=8)
        served = harness.evaluate(client, files, tmp_path)
    for layout in files:
        assert_same_scores(scores_of(served, layout), scores_of(result, layout))

    tables = [tmp_path / f"{layout}.parquet" for layout in files]
    for table, rows in zip(tables, records.values(), strict=True):
        pandas.DataFrame(rows).to_parquet(table)
    cells = [[row["question"], *row["choices"], "ABCD"[row["answer"]]] for row in records["MMLU"]]
    pandas.DataFrame(cells).to_csv(tmp_path / "anatomy_test.csv", header=False, index=False)
    assert evaluated(bevatron, folder, [*tables, tmp_path / "anatomy_test.csv"]) == [
        *ours.values(),
        ours["MMLU"] | {"task": "anatomy_test"},
    ]
