"""Instruction tuning against transformers: token ids, masks, order, losses and exports."""

import json
import random
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from downloads import download
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer, processors
from torch.utils.data import DistributedSampler
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
)

ROOT = Path(__file__).resolve().parents[2]
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
ONE_BATCH = "--dataset LLama-SFT --epochs 1 --keep-last --micro-batch-size 64"


def turns(*contents, system=None):
    head = [] if system is None else [{"role": "system", "content": system}]
    roles = ("user", "assistant")
    return head + [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


CONVERSATIONS = [
    turns("Name a colour.", "Blue."),
    turns("One?", "Un.", "Two?", "Deux.", "Three?", "Trois", system="Answer in French."),
    turns("  padded\u00a0\n", "\n\n indented: 12345 \t", system=" spaced "),
    turns("Émoji 🙂, 'quotes', \\ and {{ braces }} {eos}?", "日本語。"),
]

# The published formats, as templates.
LLAMA2 = (
    "{% set folded = messages[0].role == 'system' %}"
    "{% for turn in messages[folded | int :] %}{% if turn.role == 'user' %}"
    "{% set head = '<<SYS>>\\n' ~ messages[0].content ~ '\\n<</SYS>>\\n\\n'"
    " if folded and loop.first else '' %}"
    "{{ bos_token }}[INST] {{ (head ~ turn.content).strip() }} [/INST]"
    "{% else %} {{ turn.content.strip() }} {{ eos_token }}{% endif %}{% endfor %}"
)
HEADER = "{{ '<|start_header_id|>' ~ %s ~ '<|end_header_id|>\\n\\n' }}"
LLAMA3_TURNS = (
    "{% for turn in messages %}" + HEADER % "turn.role" + "{{ turn.content | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}" + HEADER % "'assistant'" + "{% endif %}"
)
LLAMA3 = "{{ bos_token }}" + LLAMA3_TURNS
LLAMA3_DATED = (
    '{% set date_string = "26 Jul 2024" %}{{ bos_token }}'
    + HEADER % "'system'"
    + '{{ "Cutting Knowledge Date: December 2023\\nToday Date: " ~ date_string ~ "\\n\\n" }}'
    "{% if messages[0].role == 'system' %}{{ messages[0].content | trim }}"
    "{% set messages = messages[1:] %}{% endif %}<|eot_id|>" + LLAMA3_TURNS
)


def pretrained(name):
    return download(name, "*.json", "*.txt", "model.safetensors")


@pytest.fixture(scope="module")
def smollm():
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_conversations(folder, conversations=CONVERSATIONS):
    return write_records(folder / "chat.jsonl", [{"messages": turns} for turns in conversations])


def batches(bevatron, *flags):
    """For each global batch, each row's ids and which of them are trained."""
    found = []
    for line in bevatron("batches --json", *flags).stdout.splitlines():
        batch = json.loads(line)
        rows = zip(batch["tokens"], batch["labels"], batch["loss_mask"], strict=True)
        found.append([(tokens[:1] + labels, [0, *mask]) for tokens, labels, mask in rows])
    return found


def chat_ids(tokenizer, conversation, **options):
    return tokenizer.apply_chat_template(conversation, return_dict=True, **options)["input_ids"]


def assert_same_ids(rows, tokenizer, conversations=CONVERSATIONS):
    assert sorted(ids for ids, _ in rows) == sorted(chat_ids(tokenizer, c) for c in conversations)


def tiny_model(folder, vocab_size):
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
    config = AutoConfig.for_model("llama", vocab_size=vocab_size, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def corpus():
    return [line for line in (ROOT / "docs/reference/flags.md").read_text().splitlines() if line]


def with_sentencepiece(folder, template=None):
    """A model folder that has only tokenizer.model, trained with LLaMA's settings."""
    tiny_model(folder, 500)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    settings = dict(tokenizer_class="LlamaTokenizer", legacy=True, chat_template=template)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_llama3_tokens(folder, template=None):
    bos, eos = "<|begin_of_text|>", "<|end_of_text|>"
    special = [bos, eos, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(corpus(), 500, special_tokens=special, show_progress=False)
    bpe.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token=bos, eos_token=eos, chat_template=template
    ).save_pretrained(tiny_model(folder, 500))
    return folder


def with_tokenizer_of(source, folder):
    tiny_model(folder, AutoConfig.from_pretrained(source).vocab_size)
    for file in source.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


def tune_and_export(bevatron, folder, *flags):
    result = bevatron("train --finetune --lr 0 --save", folder / "tuned", *flags)
    bevatron("convert --to hf --load", folder / "tuned", "--save", folder / "exported")
    return folder / "exported", result


def test_chatml_ids_and_masks_of_a_real_model(bevatron, smollm, tmp_path):
    data = write_conversations(tmp_path)
    (rows,) = batches(bevatron, ONE_BATCH, "--load", smollm, "--train-data", data)
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    assert_same_ids(rows, tokenizer)

    # This model pads with its end token, which must be learned all the same.
    assert tokenizer.pad_token == tokenizer.eos_token == "<|im_end|>"
    trained = {
        tokenizer.decode([id for id, counts in zip(ids, mask, strict=True) if counts])
        for ids, mask in rows
    }
    assert {"Blue.<|im_end|>", "Un.<|im_end|>Deux.<|im_end|>Trois<|im_end|>"} < trained


@pytest.mark.parametrize(
    ("make", "template", "name"),
    [
        (with_sentencepiece, LLAMA2, "llama2"),
        (with_llama3_tokens, LLAMA3, "llama3"),
        (with_llama3_tokens, LLAMA3_DATED, "llama3"),
    ],
    ids=["llama2", "llama3", "llama3.1"],
)
def test_llama_templates_and_formats_give_the_same_ids_and_are_exported(
    bevatron, tmp_path, make, template, name
):
    model = make(tmp_path / "model", template)
    flags = [ONE_BATCH, "--load", model, "--train-data", write_conversations(tmp_path)]
    (rows,) = batches(bevatron, *flags)
    original = AutoTokenizer.from_pretrained(model)
    assert_same_ids(rows, original)

    if template != LLAMA3_DATED:
        assert batches(bevatron, *flags, "--sft-template", name) == [rows]

    exported, _ = tune_and_export(bevatron, tmp_path, *flags)
    tokenizer = AutoTokenizer.from_pretrained(exported)
    assert_same_ids(rows, tokenizer)
    prompts = [chat_ids(t, turns("Hi"), add_generation_prompt=True) for t in (tokenizer, original)]
    assert prompts[0] == prompts[1]
    stops = GenerationConfig.from_pretrained(exported).eos_token_id
    assert rows[0][0][-1] in (stops if isinstance(stops, list) else [stops])


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "chatml", "file"])
def test_the_exported_template_gives_the_ids_of_training(bevatron, smollm, tmp_path, kind):
    model, flags = tmp_path / "model", []
    if kind == "bytes":
        tiny_model(model, 257)
        flags = ["--tokenizer-type ByteTokenizer"]
    elif kind == "sentencepiece":
        with_sentencepiece(model)
    else:
        with_tokenizer_of(smollm, model)
    if kind == "file":
        wording = dict(user="It's \\ {{ 1 }} {content}\r\n", generation_prompt="→", trim=True)
        (tmp_path / "mine.json").write_text(json.dumps(wording | dict(default_system="%} 'x'")))
        flags = ["--sft-template", tmp_path / "mine.json"]
    conversations = [*CONVERSATIONS, turns("Sort them.", "a b")]
    conversations[-1][0]["input"] = "b a"
    flags += [ONE_BATCH, "--load", model]
    flags += ["--train-data", write_conversations(tmp_path, conversations)]
    (rows,) = batches(bevatron, *flags)
    exported, _ = tune_and_export(bevatron, tmp_path, *flags)
    if kind == "chatml":  # The publisher's template knows no input, which joins the content.
        conversations[-1] = turns("Sort them.\n\nb a", "a b")
    assert_same_ids(rows, AutoTokenizer.from_pretrained(exported), conversations)


def test_special_tokens_in_text_follow_the_named_tokenizer(bevatron, tmp_path):
    model = with_sentencepiece(tmp_path / "model")
    data = write_records(tmp_path / "r.json", [{"prompt": "strike<s>this</s>", "completion": "ok"}])
    flags = [ONE_BATCH, "--sft-template plain --load", model, "--train-data", data]
    text = "strike<s>this</s>ok"
    [[(ids, _)]] = batches(bevatron, *flags, "--patch-tokenizer-type LLamaTokenizer")
    assert ids == [
        1,
        *AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False),
        2,
    ]
    [[(ids, _)]] = batches(bevatron, *flags, "--tokenizer-type Llama2Tokenizer")
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(model / "tokenizer.model"))
    assert ids == [1, *pieces.encode(text), 2]


@pytest.mark.parametrize("keep_last", [True, False])
def test_the_order_is_the_distributed_samplers(bevatron, tmp_path, keep_last):
    count, ranks, micro = 23, 3, 3
    records = [{"prompt": chr(65 + number), "completion": "x"} for number in range(count)]
    found = batches(
        bevatron,
        "--dataset LLama-SFT --sft-template plain --tokenizer-type ByteTokenizer --seq-length 8",
        f"--epochs 2 --seed 7 --world-size {ranks} --micro-batch-size {micro}",
        "--keep-last --train-data" if keep_last else "--train-data",
        write_records(tmp_path / "r.json", records),
    )
    expected = []
    for epoch in range(2):
        loaders = []
        for rank in range(ranks):
            sampler = DistributedSampler(range(count), ranks, rank, seed=7)
            sampler.set_epoch(epoch)
            loaders.append(torch.utils.data.BatchSampler(sampler, micro, not keep_last))
        expected += [sum(step, []) for step in zip(*loaders, strict=True)]
    assert [[ids[0] - 65 for ids, _ in rows] for rows in found] == expected


def test_extra_rows_survive_the_export(bevatron, tmp_path):
    model = with_sentencepiece(tmp_path / "model")
    flags = [ONE_BATCH, "--load", model, "--train-data", write_conversations(tmp_path)]
    flags += ["--patch-tokenizer-type LLamaTokenizer --extra-vocab-size 30 --init-method-std 0.5"]
    exported, _ = tune_and_export(bevatron, tmp_path, *flags)
    assert AutoConfig.from_pretrained(exported).attention_dropout == 0
    grown = AutoModelForCausalLM.from_pretrained(exported).state_dict()
    for name, before in load_file(model / "model.safetensors").items():
        assert torch.equal(grown[name][: len(before)], before), name
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert len(grown[name]) == 530
        assert grown[name][500:].std().item() == pytest.approx(0.5, rel=0.1)


def padded_loop(folder, steps, micro_batch, lr):
    """The losses of transformers and AdamW on the same batches, padded on the right."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    # Otherwise SmolLM2's end token, which is also its pad token, gets no gradient as an input.
    model.get_input_embeddings().padding_idx = None
    groups = [
        dict(params=[p for p in model.parameters() if p.dim() > 1], weight_decay=0.1),
        dict(params=[p for p in model.parameters() if p.dim() == 1], weight_decay=0.0),
    ]
    optimizer = torch.optim.AdamW(groups, lr, fused=True)
    losses = []
    for rows in steps:
        parts = [rows[at : at + micro_batch] for at in range(0, len(rows), micro_batch)]
        learned = sum(sum(mask) for _, mask in rows)
        total = 0.0
        for part in parts:
            ids, mask = (
                torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, column)), batch_first=True)
                for column in zip(*part, strict=True)
            )
            # With its softmax in fp32, PyTorch itself drifts from an fp64 run by more than 1e-3.
            logits = model(ids[:, :-1], use_cache=False).logits.double()
            labels = ids.masked_fill(mask == 0, -100)[:, 1:]
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            (loss * mask.sum() / learned).backward()
            total += loss.item() * mask.sum().item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total / sum(sum(mask) for _, mask in rows))
    return losses


def check_losses(bevatron, model, folder, layouts, micro_batch=2, global_batch=2, lr=3e-5):
    """Twenty steps: two epochs, each with a short last batch."""
    draw = random.Random(0)
    words = "red fox river seven stone quietly over the north lamp".split()
    records = []
    for _ in range(9 * global_batch + 1):
        chosen = draw.sample(words, draw.randint(1, 6))
        question, answer = " ".join(chosen), ", ".join(reversed(chosen))
        records.append({"system": "Reverse.", "instruction": question, "output": answer})
    flags = ["--dataset LLama-SFT --epochs 2 --keep-last --finetune --load", model]
    flags += [f"--micro-batch-size {micro_batch} --global-batch-size {global_batch}"]
    flags += ["--train-data", write_records(folder / "r.json", records)]
    expected = padded_loop(model, batches(bevatron, *flags), micro_batch, lr)
    assert len(expected) == 20
    flags += [f"--lr {lr} --lr-decay-style constant --weight-decay 0.1", NO_DROPOUT]
    for number, layout in enumerate(layouts):
        metrics = folder / f"{number}.jsonl"
        bevatron("train", *flags, layout, "--metrics-file", metrics)
        losses = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
        print(f"{layout or 'one rank'}: {losses[0]:.4f} to {losses[-1]:.4f}, off by {gap:.1e}")
        assert gap < 1e-3, layout


def test_smollm_losses_match_pytorch(bevatron, smollm, tmp_path):
    check_losses(bevatron, smollm, tmp_path, ["", "--nproc 2 --pipeline-model-parallel-size 2"])


def test_gpt2_losses_match_pytorch_under_tensor_parallelism(bevatron, tmp_path):
    """Two ranks cannot share SmolLM2's three query groups."""
    model = pretrained("openai-community/gpt2")
    check_losses(bevatron, model, tmp_path, ["--nproc 2 --tensor-model-parallel-size 2"])


def test_accumulated_losses_match_pytorch(bevatron, tmp_path):
    model = with_llama3_tokens(tmp_path / "model", LLAMA3)
    check_losses(bevatron, model, tmp_path, [""], global_batch=6, lr=3e-3)
