"""Image models compute what transformers computes, and survive every way in and out."""

import argparse
import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import vision_models as vm
from checkpoint_support import assert_same_tensors, convert, read_native, refusal
from megatron_files import chunk_state, rank_file
from PIL import Image
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CLIPImageProcessorPil,
    LlamaTokenizer,
    LlavaProcessor,
)

BYTES = "--tokenizer-type ByteTokenizer"
PLAIN = f"{BYTES} --sft-template plain"
ONE_STEP = "--train-iters 1 --lr 1e-3 --hidden-dropout 0 --attention-dropout 0 --eval-iters 0"


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def weights_of(bevatron, folder):
    return read_native(convert(bevatron, folder, folder.with_suffix(".native"), "native"))[1]


def logit_error(bevatron, folder, model, images, pixels):
    """Over four new tokens after a prompt with two images."""
    prompt, file = "Is <image> like <image>?", folder.with_suffix(".logits")
    asking = ["--prompt", Path(prompt), "--image", *images, "--logits-file", file, PLAIN]
    result = bevatron("generate --temperature 0 --tokens 4 --json --load", folder, *asking)
    new_ids = json.loads(result.stdout)["token_ids"]
    with torch.no_grad():
        embeddings = "\0" * len(model.get_image_features(pixels[:1]).pooler_output[0])
        if model.config.model_type == "internvl":
            embeddings = f"<img>{embeddings}</img>"
        ids = list(prompt.replace("<image>", embeddings).encode())
        first = model(torch.tensor([ids]), pixel_values=pixels, use_cache=True)
        decoder = model.model.language_model  # To it, a new id 0 is no image.
        rest = decoder(torch.tensor([new_ids[:-1]]), past_key_values=first.past_key_values)
        expected = torch.cat([first.logits[0, -1:], model.lm_head(rest.last_hidden_state[0])])
    return (load_file(file)["logits"] - expected).abs().max()


@pytest.fixture
def images(tmp_path):
    return [vm.write_image(tmp_path / f"{number}.png", number) for number in range(3)]


@pytest.fixture
def data(bevatron, tmp_path, images):
    """Dialogues with one, two and no images, which their first letter tells apart."""
    records = [
        dict(image="0.png", conversations=["A <image>\nWhat is it?", "Noise."]),
        dict(
            image=["1.png", "2.png"], conversations=["B <image> or <image>?", "Both", "Why?", "So"]
        ),
        dict(conversations=["C: and with no picture?", "Nothing."]),
    ]
    for record in records:
        turns = enumerate(record["conversations"])
        record["conversations"] = [{"from": ("human", "gpt")[i % 2], "value": t} for i, t in turns]
    (tmp_path / "records.json").write_text(json.dumps(records))
    files = ["--input", tmp_path / "records.json", "--image-folder", tmp_path]
    bevatron("preprocess", *files, "--output-prefix", tmp_path / "data")
    return ["--data-path", tmp_path / "data", PLAIN, "--decoder-seq-length 99 --micro-batch-size 3"]


@pytest.mark.parametrize("name", vm.MODELS)
def test_logits_and_export(bevatron, tmp_path, images, name):
    model = vm.make_model(name)
    source = saved(model, tmp_path / "hf")
    pixels = vm.pixel_values(model, images[:2])
    assert logit_error(bevatron, source, model, images[:2], pixels) < 1e-4

    exported = convert(bevatron, source, tmp_path / "exported", "hf")
    again, report = AutoModelForImageTextToText.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()), report
    used = {key: value for key, value in model.state_dict().items() if ".head." not in key}
    assert_same_tensors(again.state_dict(), used)
    assert logit_error(bevatron, exported, again, images[:2], pixels) < 1e-4


def test_llava_sees_what_its_image_processor_gives(bevatron, tmp_path):
    model = vm.make_model("llava-clip")
    sizes = dict(size={"shortest_edge": vm.TILE}, crop_size=vm.TILE)
    processor = CLIPImageProcessorPil(image_mean=[0.2, 0.4, 0.6], **sizes)
    source = saved(processor, saved(model, tmp_path / "hf"))
    images = [vm.write_image(tmp_path / f"{w}.png", w, (w, 31)) for w in (19, 50)]
    opened = [Image.open(image) for image in images]
    pixels = processor(opened, return_tensors="pt").pixel_values
    assert logit_error(bevatron, source, model, images, pixels) < 1e-4

    exported = CLIPImageProcessorPil.from_pretrained(
        convert(bevatron, source, tmp_path / "x", "hf")
    )
    assert torch.equal(exported(opened, return_tensors="pt").pixel_values, pixels)


CROPPING = dict(size={"shortest_edge": vm.TILE}, crop_size=vm.TILE)
STRETCHING = dict(size={"height": vm.TILE, "width": vm.TILE}, crop_size=vm.TILE)


@pytest.mark.parametrize(
    ("settings", "written"),
    [
        (STRETCHING, None),
        (STRETCHING, {}),
        (CROPPING, dict(size=vm.TILE)),
        (CROPPING | dict(do_normalize=False), {}),
        (CROPPING | dict(rescale_factor=1 / 128), {}),
        (CROPPING | dict(do_rescale=False, image_mean=120.0, image_std=60.0), {}),
    ],
)
def test_image_processor_settings_are_followed(bevatron, tmp_path, settings, written):
    """`written` replaces members of the processor's file; with None, there is no such file."""
    model, processor = vm.make_model("llava-clip"), CLIPImageProcessorPil(**settings)
    source = saved(model, tmp_path / "hf")
    if written is not None:
        (source / "preprocessor_config.json").write_text(json.dumps(processor.to_dict() | written))
    images = [vm.write_image(tmp_path / f"{w}.png", w, (w, 31)) for w in (19, 50)]
    pixels = processor([Image.open(image) for image in images], return_tensors="pt").pixel_values
    assert logit_error(bevatron, source, model, images, pixels) < 1e-4


def test_llava_with_its_own_processor_needs_no_flags(bevatron, tmp_path, images):
    prompt = "USER: <image>\nWhat is it? ASSISTANT:"
    pieces = ["<image>", "<unk>", "<s>", "</s>", *sorted(set(prompt) - {" "}), "\u2581"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocabulary, [], add_bos_token=True)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    cropping = CLIPImageProcessorPil(size={"shortest_edge": vm.TILE}, crop_size=vm.TILE)
    processor = LlavaProcessor(cropping, tokenizer, 4, "default", num_additional_image_tokens=1)
    model = vm.make_model("llava-clip")
    source = saved(processor, saved(model, tmp_path / "hf"))
    asking = ["--prompt", Path(prompt), "--image", images[0], "--logits-file", tmp_path / "logits"]
    bevatron("generate --tokens 1 --load", source, *asking)

    exported = convert(bevatron, source, tmp_path / "exported", "hf")
    for folder in source, exported:
        inputs = LlavaProcessor.from_pretrained(folder)(Image.open(images[0]), prompt)
        again = AutoModelForImageTextToText.from_pretrained(folder)
        expected = again(**inputs.convert_to_tensors("pt")).logits[0, -1]
        assert (load_file(tmp_path / "logits")["logits"] - expected).abs().max() < 1e-4


def test_a_tile_that_ends_inside_a_patch(bevatron, tmp_path):
    """SigLIP-400M's 384 pixels hold 27 patches of 14."""
    model = vm.make_model("llava-siglip", image_size=19)
    images = [vm.write_image(tmp_path / f"{number}.png", number, (19, 19)) for number in range(2)]
    pixels = vm.pixel_values(model, images)
    assert logit_error(bevatron, saved(model, tmp_path / "hf"), model, images, pixels) < 1e-4


@pytest.mark.parametrize("name", vm.MODELS)
def test_loss_and_every_gradient(bevatron, tmp_path, images, data, name):
    model = vm.make_model(name)
    run = ["--load", saved(model, tmp_path / "hf"), "--finetune", *data, ONE_STEP]
    batch = json.loads(bevatron("batches --json", *run).stdout)
    total = 0
    shown = {"A": images[:1], "B": images[1:], "C": []}
    assert sorted(chr(row[0]) for row in batch["tokens"]) == sorted(shown)
    for tokens, labels, mask in zip(
        batch["tokens"], batch["labels"], batch["loss_mask"], strict=True
    ):
        paths = shown[chr(tokens[0])]
        pixels = vm.pixel_values(model, paths) if paths else None
        tokens, labels = (torch.tensor(ids) % 257 for ids in (tokens, labels))  # <image> becomes 0.
        logits = model(tokens[None], pixel_values=pixels).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        total += (losses * torch.tensor(mask)).sum()
    loss = total / sum(map(sum, batch["loss_mask"]))
    loss.backward()

    # With beta1 0 and no clipping, Adam's mean is the gradient.
    saving = ["--save", tmp_path / "run", "--save-interval 1 --adam-beta1 0 --clip-grad 0"]
    bevatron("train", *run, *saving, "--metrics-file", tmp_path / "metrics")
    assert json.loads((tmp_path / "metrics").read_text())["loss"] == pytest.approx(
        loss.item(), 1e-5
    )
    ours = read_native(tmp_path / "run")[1]
    for parameter in model.parameters():
        parameter.data = parameter.grad if parameter.grad is not None else 0 * parameter.data
    for key, expected in weights_of(bevatron, saved(model, tmp_path / "gradients")).items():
        actual = ours.get("adam_mean." + key, torch.zeros_like(expected))
        # The softmax ignores a key's bias, whose gradient is therefore mere rounding.
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-7, key


def test_the_original_internvl_layout(bevatron, tmp_path):
    model = vm.make_model("internvl-6b")
    original = vm.save_original(model, tmp_path / "original", "internvl_chat", 25)
    expected = weights_of(bevatron, saved(model, tmp_path / "hf"))
    assert_same_tensors(weights_of(bevatron, original), expected)


def test_nvlm_with_its_padding_heads(bevatron, tmp_path, images):
    model = vm.as_nvlm(vm.make_model("internvl-6b"))
    source = vm.save_original(model, tmp_path / "nvlm", "NVLM_D", 32)
    asking = ["--prompt Why? --image", images[0], "--logits-file", tmp_path / "logits", BYTES]
    bevatron("generate --tokens 1 --load", source, *asking)
    text = "<|im_start|>system\nAnswer the questions.<|im_end|>\n<|im_start|>user\n<Image>"
    text += "<tile_global_thumbnail>\0\0\0\0</Image>\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    pixels = vm.pixel_values(model, images[:1])
    expected = model(torch.tensor([list(text.encode())]), pixel_values=pixels).logits[0, -1]
    assert (load_file(tmp_path / "logits")["logits"] - expected).abs().max() < 1e-4

    exported = convert(bevatron, source, tmp_path / "exported", "hf")
    assert_same_tensors(load_file(exported / "model.safetensors"), vm.original_state(model, 32))
    assert_same_tensors(weights_of(bevatron, exported), weights_of(bevatron, source))


class TestMegatron:
    """InternViT's 25 heads, padded to 32, over TP 8 and PP 2."""

    ARGS = dict(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=8,
        group_query_attention=False,
        max_position_embeddings=256,
        make_vocab_size_divisible_by=4,
        position_embedding_type="rope",
        rotary_base=10000,
        normalization="RMSNorm",
        norm_epsilon=1e-6,
        swiglu=True,
        add_bias_linear=False,
        tokenizer_type="ByteTokenizer",
        tensor_model_parallel_size=8,
        pipeline_model_parallel_size=2,
        img_h=224,  # Megatron's defaults, which a converted language model has too.
        img_w=224,
        patch_dim=16,
        vision_kv_channels=2,
    )

    @pytest.fixture(autouse=True)
    def states(self, bevatron, tmp_path):
        self.model = vm.as_nvlm(vm.make_model("internvl-6b"))
        source = vm.save_original(self.model, tmp_path / "nvlm", "NVLM_D", 32)
        self.weights = weights_of(bevatron, source)
        padded = vm.original_state(self.model, 32)
        self.states = {}
        for rank in range(8):
            for stage in range(2):
                decoder = chunk_state(self.ARGS, self.weights, 8, rank, [stage], padding="mean")
                state = {"language_model." + name: tensor for name, tensor in decoder.items()}
                if stage == 0:
                    state |= vm.megatron_vision_state(padded, 32, 8, rank)
                self.states[rank, stage] = state

    def save(self, folder, **more_args):
        for (rank, stage), state in self.states.items():
            file = rank_file(folder, rank, stage, 2, "release")
            file.parent.mkdir(parents=True)
            args = argparse.Namespace(**self.ARGS | more_args)
            torch.save(dict(args=args, checkpoint_version=3.0, model=state), file)
        (folder / "latest_checkpointed_iteration.txt").write_text("release")
        return folder

    def test_import_takes_the_feeding_from_the_arguments(self, bevatron, tmp_path):
        feeding = dict(use_tiling=True, max_num_tiles=6, use_thumbnail=True, use_tile_tags=True)
        source = self.save(tmp_path / "in", tokenizer_prompt_format="qwen2p0", **feeding)
        index, weights = read_native(convert(bevatron, source, tmp_path / "native", "native"))
        assert_same_tensors(weights, self.weights)
        assert index["model"]["vision"]["projector"]["norm"]["epsilon"] == 1e-6
        assert index["image_format"]["tile_tags"]
        assert index["image_format"]["tiling"] == dict(
            tile_height=16, tile_width=16, max_tiles=6, thumbnail=True, center_crop=False
        )

    @pytest.mark.filterwarnings("ignore:torch.distributed is")
    def test_torch_dist_with_its_stacked_layers(self, bevatron, tmp_path):
        decoder = chunk_state(self.ARGS, self.weights, 1, 0, range(2))
        state = {"language_model." + name: tensor for name, tensor in decoder.items()}
        state |= vm.megatron_vision_state(vm.original_state(self.model, 25), 25, 1, 0)
        stacks = {}
        for name in [name for name in state if ".layers." in name]:
            stacks.setdefault(re.sub(r"layers\.\d+", "layers", name), []).append(state.pop(name))
        state |= {name: torch.stack(layers) for name, layers in stacks.items()}
        dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
        args = argparse.Namespace(**self.ARGS | dict(tensor_model_parallel_size=1))
        torch.save(dict(args=args, checkpoint_version=3.0), tmp_path / "in" / "common.pt")
        assert_same_tensors(weights_of(bevatron, tmp_path / "in"), self.weights)

    def test_stages_that_were_split_after_the_arguments_were_saved(self, bevatron, tmp_path):
        source = self.save(tmp_path / "in", pipeline_model_parallel_size=1)
        assert_same_tensors(weights_of(bevatron, source), self.weights)

    def test_export(self, bevatron, tmp_path):
        layout = "--tensor-model-parallel-size 8 --pipeline-model-parallel-size 2"
        exported = convert(
            bevatron, self.save(tmp_path / "in"), tmp_path / "out", "megatron", layout
        )
        for (rank, stage), expected in self.states.items():
            state = torch.load(rank_file(exported, rank, stage, 2, "release"), weights_only=False)
            tensors = {key: value for key, value in state["model"].items() if value is not None}
            assert_same_tensors(tensors, expected)

    def test_a_checkpoint_without_a_projector(self, bevatron, tmp_path):
        for state in self.states.values():
            for name in [name for name in state if name.startswith("vision_projection")]:
                del state[name]
        expected = {k: v for k, v in self.weights.items() if not k.startswith("projector")}
        assert_same_tensors(weights_of(bevatron, self.save(tmp_path / "in")), expected)

    def test_trained_padding_heads_are_refused(self, bevatron, tmp_path):
        self.states[7, 0]["vision_model.decoder.layers.1.self_attention.linear_proj.weight"] += 1
        message = refusal(bevatron, self.save(tmp_path / "in"), tmp_path / "out")
        assert "layers.1.self_attention.linear_proj" in message and "not zero" in message


def test_llava_goes_to_megatron_without_the_layers_that_never_run(bevatron, tmp_path, images):
    model = vm.make_model("llava-clip")
    source = saved(model, tmp_path / "hf")
    exported = convert(
        bevatron, source, tmp_path / "out", "megatron", "--target-tensor-parallel-size 2"
    )
    assert "tower.layers.2.mlp.up.weight" not in weights_of(bevatron, exported)
    pixels = vm.pixel_values(model, images[:2])
    assert logit_error(bevatron, exported, model, images[:2], pixels) < 1e-4


@pytest.mark.parametrize("kind", ["clip", "clip_vision_model", "siglip", "internvl_vision"])
def test_joining_a_tower_and_training_only_a_projector(bevatron, tmp_path, images, data, kind):
    with_text = kind in ("clip", "siglip")
    sizes = dict(vision_config=vm.TOWER, text_config=vm.TEXT) if with_text else vm.TOWER
    tower = vm.randomized(AutoModel.from_config(AutoConfig.for_model(kind, **sizes)))
    decoder = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **vm.TEXT))
    joining = ["--vision-tower", saved(tower, tmp_path / "tower"), BYTES]
    joined = convert(bevatron, saved(decoder, tmp_path / "lm"), tmp_path / "j", "native", *joining)

    run = ["train --pretrained-checkpoint", joined, *data, ONE_STEP, "--freeze-ViT --freeze-LM"]
    run += ["--save", tmp_path / "run", "--save-interval 1"]
    allow = "--allow-missing-vision-projection-checkpoint"
    assert allow in bevatron(*run, status=2).stderr
    bevatron(*run, allow)
    weights = read_native(tmp_path / "run")[1]
    assert_same_tensors(
        {k: v for k, v in weights.items() if "projector" not in k}, read_native(joined)[1]
    )

    asking = ["--prompt", Path("<image>?"), "--image", images[0], "--logits-file", tmp_path / "l"]
    bevatron("generate --tokens 1 --load", tmp_path / "run", *asking)
    tower = tower.vision_model if with_text else tower
    features = tower(vm.pixel_values(tower, images[:1])).last_hidden_state[0]
    up, down = ([weights[f"projector.{m}.{k}"] for k in ("weight", "bias")] for m in ("up", "down"))
    linear, gelu = torch.nn.functional.linear, torch.nn.functional.gelu
    embedded = linear(gelu(linear(features, up[0], up[1].flatten())), down[0], down[1].flatten())
    embedded = torch.cat([embedded, decoder.get_input_embeddings().weight[None, ord("?")]])
    expected = decoder(inputs_embeds=embedded[None]).logits[0, -1]
    assert (load_file(tmp_path / "l")["logits"] - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(vision_feature_layer=[-2, -1]), "several layers"),
        (dict(vision_feature_layer=7), "vision_feature_layer"),
        (dict(projector_hidden_act="silu"), "projector_hidden_act"),
        (dict(vision_config=vm.TOWER | dict(model_type="pixtral")), "model_type"),
        (dict(vision_config=vm.TOWER | dict(image_size=20)), "position_embedding"),
        (dict(model_type="clip_vision_model"), "--vision-tower"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(bevatron, tmp_path, change, named):
    config = saved(vm.make_model("llava-clip"), tmp_path / "hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert named in refusal(bevatron, config.parent, tmp_path / "out")


def test_a_decoder_with_multipliers_gets_no_tower(bevatron, tmp_path):
    llava = saved(vm.make_model("llava-clip"), tmp_path / "hf")
    config = json.loads((llava / "config.json").read_text())
    granite = config["text_config"] | dict(model_type="granite", logits_scaling=2.0)
    decoder = AutoModelForCausalLM.from_config(AutoConfig.for_model(**granite))
    decoder.save_pretrained(tmp_path / "granite")
    joining = [tmp_path / "out", "native", "--vision-tower", llava]
    assert "--logit-multiplier" in refusal(bevatron, tmp_path / "granite", *joining, status=2)
    (llava / "config.json").write_text(json.dumps(config | dict(text_config=granite)))
    assert "--logit-multiplier" in refusal(bevatron, llava, tmp_path / "out")
