"""--sft against transformers: the ids of apply_chat_template, and the loss of its model."""

import json

import pytest
import torch
from chat_support import learned_pieces, published, save_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

MARKERS = ["<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>", "<SPECIAL_233>", "<unk>"]
MARKERS += ["<|im_start|>", "<|im_end|>"]
FIRST = [
    {"role": "system", "content": " Be brief. /no_think"},
    {"role": "user", "content": "Which way?\n"},
    {"role": "assistant", "content": " North, <unk> née <SPECIAL_233> north. "},
    {"role": "user", "content": "/think When?"},
    {"role": "assistant", "content": "At noon.<EOS>"},
]
SECOND = [
    {"role": "system", "content": ""},
    {"role": "user", "content": "And the tide?"},
    {"role": "assistant", "content": "It turns."},
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


def answering(*answers):
    return [
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": a}] for a in answers
    ]


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer", MARKERS, template=published("qwen2_5"))


@pytest.fixture
def sft(bevatron, tmp_path, tokenizer):
    def run(command, style, *flags, status=0):
        words = (
            f"{command} --sft --tokenizer-type SFTTokenizer --sft-tokenizer-prompt-format {style}"
        )
        return bevatron(words, "--tokenizer-model", tmp_path / "tokenizer", *flags, status=status)

    return run


def first_sample(sft, style, path, length):
    flags = f"--seq-length {length} --micro-batch-size 1 --train-iters 1 --split 1 --data-path"
    result = sft("batches --json", style, flags, path)
    batch = json.loads(result.stdout)
    return {key: rows[0] for key, rows in batch.items() if isinstance(rows, list) and rows}, result


@pytest.mark.parametrize(
    ("style", "text", "learned"),
    [
        (
            "nemotron-h-aligned",
            "<SPECIAL_10>System\nBe brief. /no_think\n<SPECIAL_11>User\nWhich way?\n"
            "<SPECIAL_11>Assistant\nNorth, <unk> née <SPECIAL_233> north.\n"
            "<SPECIAL_11>User\n/think When?\n<SPECIAL_11>Assistant\nAt noon.<EOS>\n",
            ["North, <unk> née ", " north.\n", "At noon.<EOS>\n"],
        ),
        (
            "nemotron-nano-v2",
            "<SPECIAL_10>System\nBe brief.\n<SPECIAL_11>User\nWhich way?\n"
            "<SPECIAL_11>Assistant\nNorth, <unk> née <SPECIAL_233> north.\n<SPECIAL_12>\n"
            "<SPECIAL_11>User\nWhen?\n<SPECIAL_11>Assistant\nAt noon.<EOS>\n<SPECIAL_12>\n",
            # With a token for each byte, the three that are passed over end inside a word.
            [
                "sistant\nNorth, ",
                " née <SPECIAL_233> north.\n<SPECIAL_12>\n",
                "sistant\nAt noon.<EOS>\n<SPECIAL_12>\n",
            ],
        ),
        (
            "identity",
            "".join(turn["content"] for turn in FIRST),
            [" North, ", " née <SPECIAL_233> north. ", "At noon.<EOS>"],
        ),
    ],
)
def test_a_format_learns_the_answers(sft, tokenizer, tmp_path, style, text, learned):
    sample, _ = first_sample(sft, style, write_rows(tmp_path / "a.jsonl", [FIRST]), 999)
    assert sample["tokens"] == tokenizer.encode(text)
    assert learned_pieces(tokenizer, sample["labels"], map(int, sample["loss_mask"])) == learned


@pytest.mark.parametrize("past_first", [999, 7, 1, 0, -5])
def test_a_pack_is_cut_and_no_label_crosses_a_boundary(sft, tokenizer, tmp_path, past_first):
    parts = [tokenizer.apply_chat_template(turns)["input_ids"] for turns in (FIRST, SECOND)]
    length = len(parts[0]) + past_first
    path = write_rows(tmp_path / "a.jsonl", [FIRST + SECOND])
    sample, result = first_sample(sft, "default", path, length)
    parts = [part for part in (parts[0][:length], parts[1][: max(past_first, 0)]) if part]
    assert sample["tokens"] == [token for part in parts for token in part]
    assert sample["position_ids"] == [place for part in parts for place in range(len(part))]
    assert sample["loss_mask"] == [m for part in parts for m in [1] * (len(part) - 1) + [0]]
    assert ("are cut" in result.stderr) == (past_first < 999)


@pytest.mark.parametrize("layout", ["", "--nproc 2", "--nproc 2 --context-parallel-size 2"])
def test_the_loss_is_that_of_each_conversation_alone(sft, tokenizer, tmp_path, layout):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path / "model")
    total = count = 0
    for turns in (FIRST, SECOND, SECOND):
        ids = torch.tensor([tokenizer.apply_chat_template(turns)["input_ids"]])
        total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    rows = write_rows(tmp_path / "a.jsonl", [FIRST + SECOND, SECOND])
    flags = "--seq-length 512 --micro-batch-size 1 --global-batch-size 2 --train-iters 1 --lr 0"
    paths = ["--train-data-path", rows, "--valid-data-path", rows, "--load", tmp_path / "model"]
    metrics = tmp_path / "metrics.jsonl"
    sft(
        "train --finetune --full-validation",
        "default",
        flags,
        layout,
        *paths,
        "--metrics-file",
        metrics,
    )
    step, validation = map(json.loads, metrics.read_text().splitlines())
    assert [step["loss"], validation["valid_loss"]] == pytest.approx([total / count] * 2, rel=1e-5)


def test_rows_come_in_order_and_each_set_goes_on_after_a_change(sft, tokenizer, tmp_path):
    small = write_rows(tmp_path / "small.jsonl", answering(*"abcd"))
    large = write_rows(tmp_path / "large.jsonl", answering(*"ABCDEFGH"))
    run = "--seq-length 8 --micro-batch-size 4 --train-iters 3 --split 75,25,0 --eval-iters 1"

    def answers(*flags):
        lines = sft("batches --json", "identity", run, *flags).stdout.splitlines()
        rows = [row for line in lines for row in json.loads(line)["tokens"]]
        return "".join(tokenizer.decode(row[1]) for row in rows)

    even = ["--data-path 1", small, "1", large]
    assert answers("--data-path", small) == "abcabcabcabc"
    assert answers(*even) == "aAbBcCaDbEcF"
    assert answers(*even, "--part valid") == "dGdH"
    shuffled = answers("--data-path", large, "--dataloader-type cyclic")
    assert shuffled != "ABCDEF" * 2
    assert sorted(shuffled) == sorted("ABCDEF" * 2)

    model = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 8"
    saving = ["--lr 0.01 --save-interval 1 --save", tmp_path / "out", "--load", tmp_path / "out"]
    sft("train --exit-interval 1", "identity", run, model, *even, *saving)
    assert answers(*even, *saving, "--resumed") == "cCaDbEcF"
    assert answers("--data-path", large, *saving, "--resumed --new-data") == "CDEFABCD"
    refusal = sft("train", "identity", run, "--data-path", large, *saving, status=2)
    assert "had other data" in refusal.stderr


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ('{"text": "x"}', "", "line 1"),
        ('{"messages": [{"role": "user", "content": "?"}]}', "", "no answer to learn"),
        ('{"prompt": "?", "completion": "!"}', "--split 9,1", "none of the 1 rows"),
        ("", "--epochs 1", "--epochs"),
        ("", "--fim-data", "--fim-data"),
    ],
)
def test_faults_are_named(sft, tmp_path, line, flags, message):
    (tmp_path / "a.jsonl").write_text(line + "\n")
    run = "--seq-length 8 --micro-batch-size 1 --train-iters 1 --data-path"
    part = "--part valid" if "split" in flags else ""
    result = sft(
        "batches", "identity", run, tmp_path / "a.jsonl", flags, part, status=1 if line else 2
    )
    assert message in result.stderr
