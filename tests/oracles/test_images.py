"""Tiles equal Pillow's, turns equal transformers', and data sets pass to and from Energon."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import webdataset
import xxhash
from megatron.energon import WorkerConfig, get_loader, get_val_dataset
from PIL import ExifTags, Image, ImageOps
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TILE = 28
RUN = (
    f"--vision-model-type siglip --img-h {TILE} --img-w {TILE} --patch-dim {TILE} --json "
    "--decoder-seq-length 900 --micro-batch-size 1 --train-iters 1"
)
BYTES = "--tokenizer-type ByteTokenizer --sft-template plain"
MAX_TILES = 6


def noise(width, height, channels=3):
    """Sharp edges, so that the resize overshoots and must clamp."""
    rng = np.random.default_rng(width * height)
    return Image.fromarray(rng.choice(np.uint8([0, 90, 255]), (height, width, channels)))


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def turns(*texts):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]


def pack(bevatron, folder, records, flags=""):
    (folder / "records.json").write_text(json.dumps(records))
    words = ["--input", folder / "records.json", "--image-folder", folder]
    bevatron("preprocess", *words, "--output-prefix", folder / "set", flags)
    return folder / "set"


def one_pass(bevatron, data, count, *flags):
    result = bevatron(
        "batches", RUN, f"--count 1 --global-batch-size {count} --data-path", data, *flags
    )
    return json.loads(result.stdout)


def by_answer(batch):
    """Each row's text and the checksums of its tiles, under its trained bytes."""
    rows = {}
    for tokens, labels, mask, tiles in zip(
        batch["tokens"], batch["labels"], batch["loss_mask"], batch["tiles"], strict=True
    ):
        answer = bytes(label for label, m in zip(labels, mask, strict=True) if m and label < 256)
        text = bytes(token for token in tokens if token < 256).decode()
        rows[answer.decode()] = text, [tile["xxh3"] for tile in tiles]
    return rows


def checksum(tile):
    values = (np.asarray(tile, np.float32) / 255 - np.float32(0.5)) / np.float32(0.5)
    return xxhash.xxh3_64_hexdigest(values.transpose(2, 0, 1).tobytes())


def pillow_tiles(file, max_tiles):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    grids = [(c, r) for c in range(1, max_tiles + 1) for r in range(1, max_tiles // c + 1)]

    def rank(grid):
        count = grid[0] * grid[1]
        filled = 2 * image.width * image.height > TILE * TILE * count
        return abs(image.width / image.height - grid[0] / grid[1]), -count if filled else count

    cols, rows = min(grids, key=rank)
    whole = image.resize((cols * TILE, rows * TILE), Image.Resampling.BICUBIC)
    corners = [(c * TILE, r * TILE) for r in range(rows) for c in range(cols)]
    tiles = [whole.crop((x, y, x + TILE, y + TILE)) for x, y in corners]
    if len(tiles) > 1:
        tiles.append(image.resize((TILE, TILE), Image.Resampling.BICUBIC))
    return [checksum(tile) for tile in tiles]


def image_files():
    sizes = [(1, 1), (28, 28), (28, 300), (56, 27), (3, 400), (4, 400), (900, 2), (641, 479)]
    sizes += np.random.default_rng(0).integers(1, 200, (30, 2)).tolist()
    files = [encoded(noise(*size), "png") for size in sizes]
    photo, clear = noise(75, 50), noise(50, 33, 4)
    files += [encoded(photo.convert(mode), "png") for mode in ("1", "L", "P")]
    files += [encoded(photo.convert("P"), "png", transparency=0), encoded(clear, "png")]
    files += [encoded(clear.convert("LA"), "png"), encoded(clear, "webp", lossless=True)]
    files += [encoded(photo, "webp"), encoded(photo.convert("L"), "jpeg")]
    files += [encoded(photo, "jpeg", subsampling=kind) for kind in range(3)]
    files += [encoded(photo, "jpeg", progressive=True), encoded(photo.convert("CMYK"), "jpeg")]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        files += [encoded(photo, kind, exif=exif) for kind in ("jpeg", "png", "webp")]
    return files


def test_tiles_equal_pillows_to_the_bit(bevatron, tmp_path):
    files = image_files()
    for at, file in enumerate(files):
        (tmp_path / str(at)).write_bytes(file)
    records = [{"image": str(at), "conversations": turns("?", at)} for at in range(len(files))]
    tiling = f"--use-tiling --max-num-tiles {MAX_TILES} --use-thumbnail"
    data = pack(bevatron, tmp_path, records)
    rows = by_answer(one_pass(bevatron, data, len(files), BYTES, tiling))
    wrong = [at for at, f in enumerate(files) if rows[str(at)][1] != pillow_tiles(f, MAX_TILES)]
    assert not wrong


CHATML = "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
HEADERS = (
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content|trim }}<|eot_id|>"
)
INSTRUCTIONS = (
    "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}"
)


@pytest.mark.parametrize(
    ("name", "start", "turn", "untrained"),
    [
        ("qwen2p0", "", CHATML, 3),
        ("nvlm-yi-34b", "<|startoftext|>", CHATML, 4),
        ("llama3p1", "<|begin_of_text|>", HEADERS, 4),
        ("mistral", "<s>", INSTRUCTIONS, 0),
    ],
)
def test_prompt_formats_equal_chat_templates(bevatron, tmp_path, name, start, turn, untrained):
    texts = ["Is <image> blue?", "\nNo, it is red. ", "And now?", "Größer."]
    special = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
    special += ["<|eot_id|>", "</s>", start or "<unused>"]
    model = Tokenizer(models.BPE())
    if name == "mistral":
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet)
    model.train_from_iterator([*texts, "assistant\n\n<img></img>"], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    tokenizer.add_tokens(["<image>"], special_tokens=True)

    messages = [{"role": "system", "content": "Answer the questions."}]
    for at, text in enumerate(texts):
        content = text.replace("<image>", "<img><image></img>")
        messages.append({"role": ("user", "assistant")[at % 2], "content": content})
    template = start + "{% for m in messages %}" + turn + "{% endfor %}"
    ids, trained = [], []
    for count, message in enumerate(messages, 1):
        ids = tokenizer.apply_chat_template(messages[:count], chat_template=template)["input_ids"]
        places = range(len(ids) - len(trained))
        trained += [message["role"] == "assistant" and at >= untrained for at in places]

    noise(9, 9).save(tmp_path / "a.png")
    data = pack(bevatron, tmp_path, [{"image": "a.png", "conversations": turns(*texts)}])
    flags = f"--tokenizer-type MultimodalTokenizer --tokenizer-prompt-format {name}"
    flags += " --image-tag-type internvl --tokenizer-model"
    batch = one_pass(bevatron, data, 1, flags, tmp_path / "tokenizer")
    assert batch["tokens"] == [ids]  # A tile of one patch is one token.
    assert batch["loss_mask"] == [[*trained[1:], False]]


def test_reads_what_energon_prepares(bevatron, tmp_path):
    files = {f"answer {at}": encoded(noise(30 + at, 20), "jpeg") for at in range(8)}
    (tmp_path / "set" / "parts").mkdir(parents=True)
    with webdataset.ShardWriter(str(tmp_path / "set/parts/%02d.tar"), maxcount=2) as writer:
        for at, (answer, file) in enumerate(files.items()):
            name = f"é/{'long' * 30}{at}"
            writer.write({"__key__": name, "jpg": file, "json": turns(f"question {at}", answer)})
    field_map = {"image": "jpg", "context": "json[0][value]", "answers": "json[1][value]"}
    prepare = [Path(sys.executable).with_name("energon"), "prepare", tmp_path / "set"]
    prepare += ["--non-interactive", "--split-ratio", "3,1,0", "--num-workers", "1"]
    prepare += ["--sample-type", "VQASample", "--field-map", json.dumps(field_map)]
    subprocess.run(prepare, check=True, timeout=300)

    (tmp_path / "blend.yaml").write_text(
        "__module__: megatron.energon\n__class__: MetadatasetV2\n"
        "splits: {train: {blend: [{path: set}]}, val: {path: set}}\n"
    )
    for part, split, count in [("train", "train", 6), ("valid", "val", 2)]:
        theirs = energon_samples(tmp_path / "blend.yaml", split)
        assert len(theirs) == count
        batch = one_pass(bevatron, tmp_path / "blend.yaml", count, BYTES, f"--part {part}")
        assert by_answer(batch) == {
            s.answers[0]: (f"\n{s.context[0]}{s.answers[0]}", pillow_tiles(files[s.answers[0]], 1))
            for s in theirs
        }


def energon_samples(path, split):
    """Batches of one, in which each field is a list."""
    workers = WorkerConfig(rank=0, world_size=1, num_workers=0)
    dataset = get_val_dataset(path, split_part=split, worker_config=workers, batch_size=1)
    return list(get_loader(dataset))


def test_energon_reads_what_preprocess_writes(bevatron, tmp_path):
    images = {f"{at}.{kind}": noise(20 + at, 9) for at, kind in enumerate(["jpeg", "png", "webp"])}
    for name, image in images.items():
        image.save(tmp_path / name)
    records = [
        {"image": list(images)[:count], "conversations": turns("Größe?", str(count))}
        for count in range(4)
    ]
    data = pack(bevatron, tmp_path, records, "--split 3,1")
    samples = energon_samples(data, "train") + energon_samples(data, "val")
    samples.sort(key=lambda sample: sample.texts[0][1]["value"])
    assert [sample.texts[0] for sample in samples] == [r["conversations"] for r in records]
    for sample, record in zip(samples, records, strict=True):
        for pixels, name in zip(sample.images[0], record["image"], strict=True):
            levels = (pixels * 255).round().permute(1, 2, 0).numpy()
            assert np.array_equal(levels, np.asarray(Image.open(tmp_path / name)))
