"""An export gives back what its source had: towers, types, ids and the keys that we do not use."""

import json

import pytest
import torch
import vision_models as vm
from checkpoint_support import assert_same_tensors, convert, refusal
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

BYTES = "--tokenizer-type ByteTokenizer"
TRAIN = (
    "train --threads 1 --mock-data --seq-length 16 --micro-batch-size 1 --global-batch-size 2 "
    f"--lr 1e-2 --train-iters 3 --eval-iters 0 --save-interval 1 {BYTES}"
)
TEXT = dict(vocab_size=264, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
TEXT |= dict(num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=64)
TEXT |= dict(bos_token_id=258, eos_token_id=[256, 259], pad_token_id=257)
DELTA_NET = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=8)
DELTA_NET |= dict(linear_value_head_dim=8, layer_types=["linear_attention", "full_attention"])
ROTARY = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5)
ROTARY |= dict(mrope_section=[2, 1, 1], mrope_interleaved=True)
TOWER = dict(hidden_size=16, intermediate_size=16, patch_size=4)
WRAPPERS = {
    "gemma3": dict(
        text_config=TEXT | dict(head_dim=16, sliding_window=4, final_logit_softcapping=2.0),
        vision_config=TOWER | dict(num_hidden_layers=1, num_attention_heads=2, image_size=8),
        mm_tokens_per_image=4,
    ),
    "qwen3_5": dict(
        text_config=TEXT | DELTA_NET | dict(head_dim=16, rope_parameters=ROTARY),
        vision_config=TOWER | dict(depth=1, num_heads=2, out_hidden_size=32),
    ),
}
EXPERTS = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
WRAPPERS["qwen3_5_moe"] = WRAPPERS["qwen3_5"] | dict(
    text_config=WRAPPERS["qwen3_5"]["text_config"] | EXPERTS
)
PROCESSORS = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return {n: t for file in folder.glob("model*.safetensors") for n, t in load_file(file).items()}


def is_carried(name):
    return any(part in name for part in ("vision_tower.", "projector.", "visual.", "mtp."))


def wrapped_folder(folder, kind, original_names=True, **settings):
    config = AutoConfig.for_model(kind, **WRAPPERS[kind], **settings)
    model = vm.randomized(AutoModelForImageTextToText.from_config(config)).bfloat16()
    model.save_pretrained(folder, save_original_format=original_names)
    if kind.startswith("qwen3_5"):
        tensors = tensors_of(folder) | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()}
        tensors |= {name: t.float() for name, t in tensors.items() if name.endswith("A_log")}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name in PROCESSORS:
        (folder / name).write_text(f'{{"made_up":   "{name}"}}')
    return folder


@torch.no_grad()
def assert_same_logits(bevatron, tmp_path, ours, theirs, *flags):
    model, report = AutoModelForImageTextToText.from_pretrained(
        theirs, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    file, prompt = tmp_path / "logits", "the-prompt-is-long"
    command = f"generate --json --tokens 1 --overwrite --prompt {prompt} {BYTES} --logits-file"
    result = bevatron(command, file, "--load", ours, *flags)
    expected = model(torch.tensor([list(prompt.encode())])).logits[0, -1]
    torch.testing.assert_close(load_file(file)["logits"][0], expected, atol=1e-4, rtol=1e-4)
    return result.stderr


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("original_names", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_a_wrapped_decoder_and_its_export(bevatron, tmp_path, kind, original_names, tied):
    source = wrapped_folder(tmp_path / "source", kind, original_names, tie_word_embeddings=tied)
    assert "Only its text model is run" in assert_same_logits(bevatron, tmp_path, source, source)
    native = convert(bevatron, source, tmp_path / "native", "native")
    for start, out in (source, tmp_path / "direct"), (native, tmp_path / "out"):
        convert(bevatron, start, out, "hf", "--max-shard-bytes 20000")
        assert_same_tensors(tensors_of(out), tensors_of(source))
        assert config_of(out) == config_of(source)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_tower_outlasts_training_and_its_source(bevatron, tmp_path, kind):
    source, run = wrapped_folder(tmp_path / "source", kind), tmp_path / "run"
    saving = ("--keep-last-checkpoints 1 --nproc 2 --async-save --save", run)
    bevatron(TRAIN, *saving, "--exit-interval 1 --finetune --load", source)
    source = source.rename(tmp_path / "moved")
    bevatron(TRAIN, *saving, "--load", run)
    out = convert(bevatron, run, tmp_path / "out", "hf")
    before, after = tensors_of(source), tensors_of(out)
    assert {n: t.dtype for n, t in after.items()} == {n: t.dtype for n, t in before.items()}
    assert all(torch.equal(t, after[name]) for name, t in before.items() if is_carried(name))
    assert not any(torch.equal(t, after[name]) for name, t in before.items() if "up_proj" in name)
    assert config_of(out) == config_of(source)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in PROCESSORS)
    exact = convert(bevatron, run, tmp_path / "exact", "hf", "--dtype fp32")
    assert_same_logits(bevatron, tmp_path, run, exact)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_flags_change_the_decoder_inside_its_wrapper(bevatron, tmp_path, kind):
    source, run = wrapped_folder(tmp_path / "source", kind), tmp_path / "run"
    changes = "--rotary-base 300 --extra-vocab-size 20"
    bevatron(TRAIN, changes, "--save", run, "--finetune --load", source)
    out = convert(bevatron, run, tmp_path / "out", "hf", "--dtype fp32")
    assert_same_logits(bevatron, tmp_path, run, out)
    before, after = config_of(source), config_of(out)
    assert after["vision_config"] == before["vision_config"]
    assert after["text_config"]["vocab_size"] == 277
    if kind.startswith("qwen3_5"):
        assert AutoConfig.from_pretrained(out).text_config.rope_parameters["mrope_section"] == [
            2,
            1,
            1,
        ]


def test_a_pickled_tower_is_carried(bevatron, tmp_path):
    source = wrapped_folder(tmp_path / "source", "gemma3")
    tensors = {name: tensor.clone() for name, tensor in tensors_of(source).items()}
    torch.save(tensors, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert_same_tensors(tensors_of(convert(bevatron, source, tmp_path / "out", "hf")), tensors)


def test_a_damaged_tower_is_noticed(bevatron, tmp_path):
    source = wrapped_folder(tmp_path / "source", "gemma3")
    native = convert(bevatron, source, tmp_path / "native", "native")
    (file,) = native.glob("*/heritage/carried.safetensors")
    contents = file.read_bytes()
    for damaged in contents[:-1], contents[:-1] + bytes([contents[-1] ^ 1]):
        file.write_bytes(damaged)
        assert "is damaged" in refusal(bevatron, native, tmp_path / "out", "hf")
        assert "is damaged" in bevatron("inspect", native, status=1).stderr
        result = bevatron(TRAIN, "--save", tmp_path / "run", "--finetune --load", native, status=1)
        assert "is damaged" in result.stderr and "lm loss" not in result.stdout


FAMILIES = "llama mistral qwen3 qwen3_5_text gemma2 gemma3_text phi3 olmo2 olmo3 smollm3 granite"


@pytest.mark.parametrize("family", [*FAMILIES.split(), "gpt_neox"])
def test_a_tuned_model_keeps_its_settings(bevatron, tmp_path, family):
    source = tmp_path / "source"
    settings = TEXT | dict(my_notes=dict(a=[1, None]), use_cache=False)
    if family == "qwen3_5_text":
        settings |= DELTA_NET
    if family.startswith(("gemma", "qwen")):
        settings |= dict(head_dim=16)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    model.to(torch.float16 if family == "gpt_neox" else torch.bfloat16).save_pretrained(source)
    expected = config_of(source)
    private = dict(_name_or_path="/home/me/model", auto_map=dict(AutoConfig="code.Config"))
    (source / "config.json").write_text(json.dumps(expected | private))
    for name, flags in ("same", ""), ("changed", "--rotary-base 300"):
        bevatron(TRAIN, flags, "--save", tmp_path / name, "--finetune --load", source)
        out = convert(bevatron, tmp_path / name, tmp_path / f"{name}-out", "hf")
        assert {tensor.dtype for tensor in tensors_of(out).values()} == {model.dtype}
    same = config_of(tmp_path / "same-out")
    assert {key: same[key] for key in expected} == expected and not same.keys() & private.keys()
    reread = AutoConfig.from_pretrained(tmp_path / "same-out")
    assert reread.rope_parameters == model.config.rope_parameters
    changed = config_of(out)
    for key in "model_type my_notes use_cache dtype bos_token_id eos_token_id pad_token_id".split():
        assert changed[key] == expected[key], key
    assert "300" in json.dumps(AutoConfig.from_pretrained(out).rope_parameters)


def sizes(hidden, ffn, layers, heads, groups, **others):
    return others | dict(
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
    )


GEMMA = sizes(5376, 21504, 62, 32, 16, head_dim=128, query_pre_attn_scalar=168, sliding_window=1024)
GEMMA |= dict(rope_scaling=dict(factor=8.0, rope_type="linear"))


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (sizes(4096, 12288, 36, 32, 8, model_type="qwen3", vocab_size=151936), 8_190_735_360),
        (dict(model_type="gemma3", text_config=GEMMA), 27_009_346_304),
        (sizes(5120, 17920, 40, 40, 10, model_type="phi3", vocab_size=100352), 14_659_507_200),
    ],
    ids=["Qwen3-8B", "Gemma-3-27B", "Phi-4"],
)
def test_a_plan_needs_only_config_json(bevatron, tmp_path, config, count):
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = bevatron("plan --json --device h100 --seq-length 64 --load", tmp_path).stdout
    assert json.loads(plan)["parameters"] == count
    with torch.device("meta"):
        text = AutoConfig.from_pretrained(tmp_path).get_text_config()
        assert AutoModelForCausalLM.from_config(text).num_parameters() == count


@pytest.mark.parametrize(
    "tokenizer", ["--tokenizer-type NullTokenizer --vocab-size 263", "--vocab-size 264"]
)
def test_a_folder_without_a_tokenizer_keeps_its_ids_and_settings(bevatron, tmp_path, tokenizer):
    source, run, name = tmp_path / "source", tmp_path / "run", "generation_config.json"
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TEXT)).save_pretrained(source)
    settings = dict(do_sample=True, temperature=0.6, eos_token_id=[256, 260])
    (source / name).write_text(json.dumps(settings))
    bevatron(TRAIN.replace(BYTES, tokenizer), "--finetune --load", source, "--save", run)
    for start, stops in (source, {256, 259, 260}), (run, {256, 259, 260, 263}):
        out = convert(bevatron, start, tmp_path / f"{start.name}-out", "hf")
        assert all(config_of(out)[key] == TEXT[key] for key in TEXT if key.endswith("token_id"))
        written = json.loads((out / name).read_text())
        assert (written["temperature"], set(written["eos_token_id"])) == (0.6, stops)


def test_gpt_neox_is_refused_inside_an_image_model(bevatron, tmp_path):
    config = AutoConfig.for_model("llava", text_config=TEXT | dict(model_type="gpt_neox"))
    config.save_pretrained(tmp_path / "source")
    message = refusal(bevatron, tmp_path / "source", tmp_path / "out")
    assert "gpt_neox is supported only alone" in message
