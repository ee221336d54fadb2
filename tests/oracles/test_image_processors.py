"""An imported model sees the pixels that its image processor gives it, and so does its export."""

import json

import numpy as np
import pytest
import vision_models as vm
import xxhash
from checkpoint_support import convert, refusal
from PIL import Image
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    CLIPImageProcessorPil,
    GotOcr2ImageProcessorPil,
    LlavaImageProcessorPil,
    SiglipImageProcessorPil,
)

BYTES = "--tokenizer-type ByteTokenizer"
SIZES = [(19, 31), (50, 31), (16, 16), (5, 9), (16, 40), (333, 77), (3, 400), (48, 96)]
TILE = {"height": vm.TILE, "width": vm.TILE}
CROPPING = dict(size={"shortest_edge": vm.TILE}, crop_size=vm.TILE)
CLASSES = {
    kind.__name__.removesuffix("Pil"): kind
    for kind in (
        CLIPImageProcessorPil,
        GotOcr2ImageProcessorPil,
        LlavaImageProcessorPil,
        SiglipImageProcessorPil,
    )
}


@pytest.fixture
def images(bevatron, tmp_path):
    """Also packs them into the set `data`, each with its number as the answer."""
    paths = [vm.write_image(tmp_path / f"{at}.png", at, size) for at, size in enumerate(SIZES)]
    records = [
        dict(
            image=path.name,
            conversations=[{"from": "human", "value": "?"}, {"from": "gpt", "value": path.stem}],
        )
        for path in paths
    ]
    (tmp_path / "records.json").write_text(json.dumps(records))
    files = ["--input", tmp_path / "records.json", "--image-folder", tmp_path]
    bevatron("preprocess", *files, "--output-prefix", tmp_path / "data")
    return [Image.open(path) for path in paths]


def write_processor(folder, kind, settings):
    text = json.dumps(dict(image_processor_type=kind) | settings)
    (folder / "preprocessor_config.json").write_text(text)
    return folder


def model_with(folder, name, kind, settings):
    vm.make_model(name).save_pretrained(folder)
    return write_processor(folder, kind, settings)


def checksum(tile):
    patches = tile.reshape(3, 4, 4, 4, 4).transpose(1, 3, 0, 2, 4)
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(patches, np.float32).tobytes())


def their_tiles(folder, images):
    kind = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    processor = CLASSES[kind].from_pretrained(folder)
    # What InternVLProcessor passes.
    options = dict(crop_to_patches=True) if kind == "GotOcr2ImageProcessor" else {}
    return [
        [checksum(tile) for tile in processor(image, **options, return_tensors="np").pixel_values]
        for image in images
    ]


def our_tiles(bevatron, folder, *flags):
    run = f"{BYTES} --sft-template plain --finetune --decoder-seq-length 200 --train-iters 1"
    run += f" --json --micro-batch-size {len(SIZES)} --data-path"
    result = bevatron("batches", run, folder.parent / "data", "--load", folder, *flags)
    assert "image processor" not in result.stderr
    batch = json.loads(result.stdout)
    answers = [
        labels[mask.index(1)]
        for labels, mask in zip(batch["labels"], batch["loss_mask"], strict=True)
    ]
    rows = sorted(zip(answers, batch["tiles"], strict=True), key=lambda row: row[0])
    return [[tile["xxh3"] for tile in tiles] for _, tiles in rows]


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        *(("llava-clip", "CLIPImageProcessor", CROPPING | dict(resample=n)) for n in range(6)),
        ("llava-clip", "CLIPImageProcessor", CROPPING | dict(size=21, do_pad=True)),
        ("llava-clip", "CLIPImageProcessor", CROPPING | dict(size={"height": 19, "width": 24})),
        ("llava-clip", "CLIPImageProcessor", CROPPING | dict(size=20, default_to_square=True)),
        ("llava-clip", "CLIPImageProcessor", CROPPING | dict(do_normalize=None)),
        ("llava-clip", "CLIPImageProcessor", dict(size=TILE, do_center_crop=None)),
        ("llava-siglip", "SiglipImageProcessor", dict(size=vm.TILE, default_to_square=True)),
        ("llava-clip", "LlavaImageProcessor", CROPPING | dict(do_pad=True)),
        ("llava-clip", "LlavaImageProcessor", CROPPING | dict(do_pad=True, size=20, resample=2)),
        ("llava-clip", "SiglipImageProcessor", dict(size=TILE, resample=2)),
        ("llava-siglip", "CLIPImageProcessor", CROPPING),
        ("internvl-300m", "GotOcr2ImageProcessor", dict(size=vm.TILE, resample=2)),
    ],
)
def test_settings_are_followed_kept_and_exported(bevatron, tmp_path, images, name, kind, settings):
    source = model_with(tmp_path / "hf", name, kind, settings)
    expected = their_tiles(source, images)
    native = convert(bevatron, source, tmp_path / "native", "native", BYTES)
    assert our_tiles(bevatron, native) == expected
    exported = convert(bevatron, native, tmp_path / "exported", "hf")
    assert their_tiles(exported, images) == expected
    assert our_tiles(bevatron, exported) == expected


def test_a_null_turns_rescaling_off(bevatron, tmp_path, images):
    source = model_with(tmp_path / "hf", "llava-clip", "CLIPImageProcessor", CROPPING)
    tiles = {}
    for value in True, False, None:
        write_processor(source, "CLIPImageProcessor", CROPPING | dict(do_rescale=value))
        tiles[value] = our_tiles(bevatron, source), their_tiles(source, images)
    assert tiles[None] == tiles[False]
    assert tiles[None][0] != tiles[True][0]


def test_flags_that_describe_the_run_keep_the_filter(bevatron, tmp_path, images):
    settings = CROPPING | dict(size=20, do_pad=True, resample=2)
    source = model_with(tmp_path / "hf", "llava-clip", "LlavaImageProcessor", settings)
    tiled = our_tiles(bevatron, source, "--use-tiling --max-num-tiles 4 --use-thumbnail")
    write_processor(source, "GotOcr2ImageProcessor", dict(size=TILE, resample=2, max_patches=4))
    assert tiled == their_tiles(source, images)


@pytest.mark.parametrize(
    ("tower", "kind", "settings"),
    [
        ("siglip_vision_model", "SiglipImageProcessor", dict(size=TILE, resample=2)),
        ("clip_vision_model", "CLIPImageProcessor", CROPPING | dict(size=18)),
    ],
)
def test_a_joined_tower_brings_its_processor(bevatron, tmp_path, images, tower, kind, settings):
    AutoModel.from_config(AutoConfig.for_model(tower, **vm.TOWER)).save_pretrained(tmp_path / "t")
    write_processor(tmp_path / "t", kind, settings)
    decoder = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **vm.TEXT))
    decoder.save_pretrained(tmp_path / "lm")
    joining = ["--vision-tower", tmp_path / "t", BYTES]
    joined = convert(bevatron, tmp_path / "lm", tmp_path / "joined", "native", *joining)
    tiles = our_tiles(bevatron, joined, "--allow-missing-vision-projection-checkpoint")
    assert tiles == their_tiles(tmp_path / "t", images)


def test_what_cannot_be_followed_is_refused_by_name(bevatron, tmp_path):
    source = model_with(tmp_path / "hf", "llava-clip", "CLIPImageProcessor", {})
    for named, change in [
        ("resample", dict(resample=6)),
        ("do_resize", dict(do_resize=False)),
        ("use_square_size", dict(use_square_size=True)),
        ("crop_size", dict(crop_size=12)),
        ("size", dict(size=12)),
        ("size", dict(do_center_crop=False)),
        ("longest_edge", dict(size={"shortest_edge": 16, "longest_edge": 20})),
        ("pad_size", dict(do_pad=True, pad_size=20)),
        ("image_processor_type", dict(image_processor_type="LlavaNextImageProcessor")),
        ("do_pad", dict(image_processor_type="LlavaImageProcessor", do_pad=True, do_rescale=False)),
    ]:
        write_processor(source, "CLIPImageProcessor", CROPPING | change)
        message = refusal(bevatron, source, tmp_path / "out")
        assert "preprocessor_config.json" in message and named in message, change

    settings = dict(size=TILE, min_patches=2)
    source = model_with(tmp_path / "vl", "internvl-300m", "GotOcr2ImageProcessor", settings)
    assert "min_patches" in refusal(bevatron, source, tmp_path / "out")
