"""Records as they ship, and what becomes of a model's template, against transformers."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
import torch
from chat_support import TEMPLATES, learned_pieces, published, run_batches, save_tokenizer
from datasets import Dataset, DatasetDict
from downloads import download, shared
from test_chat_templates import CONVERSATIONS, TOOLS
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

CHATML = ["<|im_start|>", "<|im_end|>"]
RUN = "--epochs 1 --keep-last --micro-batch-size 64"
CALL = CONVERSATIONS["call"]


def model_with(folder, template, markers=CHATML):
    tokenizer = save_tokenizer(folder, markers, 40, template)
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder, AutoTokenizer.from_pretrained(folder)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def tune(bevatron, folder, model, *flags):
    data = write_lines(folder / "chat.jsonl", [CALL, CONVERSATIONS["plain"]])
    tuned = folder / "tuned"
    bevatron(
        "train --finetune --lr 1e-4",
        RUN,
        "--load",
        model,
        "--save",
        tuned,
        "--train-data",
        data,
        *flags,
    )
    return tuned


def export(bevatron, source, target, to="hf"):
    bevatron("convert --load", source, "--save", target, "--to", to)
    return target


@pytest.mark.parametrize("form", ["file", "settings", "several files", "several in the settings"])
def test_a_tuned_model_keeps_its_publishers_template(bevatron, executable, tmp_path, form):
    templates = {
        "default": published("smollm2"),
        "tool_use": published("qwen2_5"),
        "rag": "{{ documents }}",
    }
    template = templates if form.startswith("several") else published("qwen2_5")
    model, source = model_with(tmp_path / "model", template)
    if form.endswith("settings"):
        (model / "chat_template.jinja").unlink()
        shutil.rmtree(model / "additional_chat_templates", ignore_errors=True)
        source.save_pretrained(model, save_jinja_files=False)
    tuned = tune(bevatron, tmp_path, model)
    shutil.rmtree(model)
    there_and_back = export(
        bevatron, export(bevatron, tuned, tmp_path / "megatron", "megatron"), tmp_path / "back"
    )
    for folder in (export(bevatron, tuned, tmp_path / "exported"), there_and_back):
        exported = AutoTokenizer.from_pretrained(folder)
        assert exported.chat_template == source.chat_template
        assert not (folder / "sft_template.json").exists()
        records = [CALL, CONVERSATIONS["plain"]]
        rows, _ = run_batches(executable, records, "--load", folder)
        for record, (ids, _) in zip(records, rows, strict=True):
            given = dict(conversation=record["messages"], tools=record.get("tools"))
            assert exported.apply_chat_template(**given) == source.apply_chat_template(**given)
            assert ids == source.apply_chat_template(**given)["input_ids"]
        assert "<tool_call>" in exported.decode(rows[0][0])


def test_a_chosen_template_replaces_the_publishers_and_keeps_its_settings(
    bevatron, executable, tmp_path
):
    model, _ = model_with(tmp_path / "model", {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"})
    flags = [
        "--sft-template",
        TEMPLATES / "qwen3.jinja",
        '--chat-template-kwargs {"enable_thinking":false}',
    ]
    folder = export(bevatron, tune(bevatron, tmp_path, model, *flags), tmp_path / "exported")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.chat_template == published("qwen3")
    assert str(TEMPLATES) not in (folder / "sft_template.json").read_text()

    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}],
        add_generation_prompt=True,
        enable_thinking=False,
        return_tensors="pt",
    )
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(
        **prompt, max_new_tokens=6, do_sample=False
    )
    ours = bevatron("generate --prompt Hi --tokens 6 --temperature 0 --json --load", folder).stdout
    assert json.loads(ours)["token_ids"] == expected[0, prompt["input_ids"].shape[1] :].tolist()

    _, errors = run_batches(
        executable, [CALL], "--load", folder, "--chat-template-kwargs", '{"think": 1}'
    )
    assert "has no setting 'think'" in errors


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "mistral_nemo", "gptoss"])
def test_each_form_of_a_call_gives_what_transformers_writes_for_its_own(executable, tmp_path, name):
    model, tokenizer = model_with(tmp_path, published(name))
    call = {"name": "tide", "arguments": {"port": "Oslo", "days": [1, 2]}}
    ask, reply = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "Noon."}
    result = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "12"}

    def with_call(function):
        calls = [{"id": "call00001", "type": "function", "function": function}]
        return [ask, {"role": "assistant", "content": "", "tool_calls": calls}, result, reply]

    as_string = call | {"arguments": json.dumps(call["arguments"], separators=(",", ":"))}
    functions = [tool["function"] for tool in TOOLS]
    turns = zip(
        ("human", "function_call", "observation", "gpt"),
        ("When?", json.dumps(call), "12", "Noon."),
        strict=True,
    )
    legacy = {"role": "assistant", "content": "", "function_call": as_string}
    records = [
        dict(messages=with_call(as_string), tools=TOOLS),
        dict(
            conversations=[{"from": who, "value": text} for who, text in turns],
            tools=json.dumps(functions),
        ),
        dict(
            messages=[ask, legacy, {"role": "function", "content": "12"}, reply],
            functions=functions,
        ),
        dict(messages=json.dumps(with_call(call)), tools=json.dumps(TOOLS)),
    ]
    rows, errors = run_batches(executable, records, "--load", model)
    expected = tokenizer.apply_chat_template(with_call(call), tools=TOOLS, tokenize=False)
    assert [tokenizer.decode(ids) for ids, _ in rows] == [expected] * len(records), errors


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "gemma4_training", "glm4moe"])
def test_marks_and_prompts_keep_answers_from_being_learned(executable, tmp_path, name):
    model, tokenizer = model_with(tmp_path, published(name))
    turns = CONVERSATIONS["turns"]["messages"]
    marked = [
        turn | {"train": False} if turn["content"].startswith("ZA1") else turn for turn in turns
    ]
    rows, _ = run_batches(
        executable,
        [dict(messages=marked), dict(prompt=turns[:5], completion=turns[5:])],
        "--load",
        model,
    )
    learned = ["".join(learned_pieces(tokenizer, *row)) for row in rows]
    assert [[word in text for word in ("ZA1", "ZA2", "ZA3")] for text in learned] == [
        [False, True, True],
        [False, False, True],
    ]
    assert rows[0][0] == rows[1][0] == tokenizer.apply_chat_template(turns)["input_ids"]


def test_a_model_that_stops_by_opening_the_next_turn_learns_that(executable, tmp_path):
    model, tokenizer = model_with(tmp_path, published("glm4moe"), ["<|user|>", "<|assistant|>"])
    (model / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.encode("<EOS><|user|>")})
    )
    (row,), _ = run_batches(executable, [CONVERSATIONS["system and turns"]], "--load", model)
    assert [piece.endswith("<|user|>") for piece in learned_pieces(tokenizer, *row)] == [True] * 2


def test_what_is_not_used_is_named_once_with_its_count(executable, tmp_path):
    model, _ = model_with(tmp_path, published("smollm2"))
    records = [CALL | {"id": 1}, CONVERSATIONS["reasoning"] | {"id": 2, "source": "web"}]
    _, messages = run_batches(executable, records, "--load", model)
    assert messages.count("keys that are not used: 'id' in 2, 'source' in 1") == 1
    for key in ("reasoning_content", "tool_calls", "tools"):
        assert messages.count(f"'{key}' in 1") == 1


def test_tables_and_folders_give_the_batches_of_their_json(bevatron, tmp_path):
    model, _ = model_with(tmp_path / "model", published("qwen3"))
    chats = [
        {"messages": CONVERSATIONS[key]["messages"]} for key in ("plain", "reasoning", "turns")
    ]
    pairs = [{"de": 'Ja, "so"\n', "en": "007"}, {"de": "Nein", "en": "No"}]

    def batches(*flags):
        return bevatron("batches --json", RUN, "--load", model, "--train-data", *flags).stdout

    expected = batches(write_lines(tmp_path / "chats.jsonl", chats))
    Dataset.from_list(chats).to_parquet(tmp_path / "chats.parquet")
    assert batches(tmp_path / "chats.parquet") == expected
    splits = dict(train=chats, validation=chats[:1], test=chats[1:2])
    DatasetDict({k: Dataset.from_list(v) for k, v in splits.items()}).save_to_disk(tmp_path / "set")
    assert batches(tmp_path / "set") == expected
    held_out = json.loads(batches(tmp_path / "set", "--part valid").splitlines()[0])["tokens"]
    assert [row for row in held_out if row] == json.loads(
        batches(write_lines(tmp_path / "one.jsonl", chats[:1]))
    )["tokens"]

    pandas.DataFrame(pairs).to_csv(tmp_path / "pairs.csv", index=False)
    named = [{"prompt": pair["de"], "completion": pair["en"]} for pair in pairs]
    mapped = batches(tmp_path / "pairs.csv", "--columns prompt=de completion=en")
    assert mapped == batches(write_lines(tmp_path / "pairs.jsonl", named))


def test_a_split_is_the_same_for_training_and_for_eval(bevatron, tmp_path):
    model, _ = model_with(tmp_path / "model", published("qwen3"))
    records = [{"prompt": f"{number}?", "completion": "x" * number} for number in range(1, 21)]
    data = [
        "--train-data",
        write_lines(tmp_path / "all.jsonl", records),
        "--split 80,20",
        "--load",
        model,
    ]
    log = bevatron("train --finetune --lr 0 --seed 7", RUN, *data).stdout
    assert "training records: 16, by --split" in log
    assert "validation records: 4, by --split" in log
    loss = json.loads(bevatron("eval --json", *data).stdout)["loss"]
    assert float(log.split("lm loss value: ")[-1].split()[0]) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("file", "flags", "learned", "shown"),
    [
        ("chat", "template", None, "You guide ships."),
        ("masked", "model --sft-template chatml", "4", "5"),
        ("parts", "model --sft-template chatml", "High.", "High."),
    ],
)
def test_reported_faults(bevatron, tmp_path, file, flags, learned, shown):
    cases = shared("findings/cases")
    folder, *more = flags.split()
    for name in ("model", folder):
        shutil.copytree(
            cases / name, tmp_path / "m", dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    text = bevatron(
        "batches", RUN, "--load", tmp_path / "m", *more, "--train-data", cases / f"{file}.jsonl"
    ).stdout
    assert shown in text
    assert "messages[0]" not in text
    assert learned is None or (text.count("[trained:") == 1 and f'[trained: "{learned}' in text)


def test_a_real_model_answers_by_default(bevatron):
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct", "*.json", "*.txt", "model.safetensors")
    answer = bevatron(
        "generate --temperature 0 --tokens 16 --prompt",
        Path("What is the capital of France?"),
        "--load",
        model,
    )
    assert "Paris" in answer.stdout
