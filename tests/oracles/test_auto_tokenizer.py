"""A Hugging Face folder gives the ids of AutoTokenizer, and so does its export."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
from checkpoint_support import convert, read_native, refusal
from downloads import download
from tokenizer_support import assert_preprocessed, awkward_texts
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

ROOT = Path(__file__).resolve().parents[2]
TEXTS = [
    # transformers applies a SentencePiece model's normaliser to one letter at a time, and so does
    # not compose Korean syllables.
    *(text.replace("\u1161", "") for text in awkward_texts(150)[:-3]),
    "<|im_start|>user\nHi <|im_end|> <|im_end|>a <ctl> b<own>c <own> <extra><pad> <unk>",
    " <s> a  b",
    "<CLS>a<EOD> b <PAD><SEP></s><MASK>",
]
PIECES = {
    "llama": dict(
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
    ),
    "symbols": dict(model_type="bpe", control_symbols=["<ctl>"], user_defined_symbols=["<own>"]),
    "unigram": dict(model_type="unigram", byte_fallback=True),
}
SIZE = 440


def listed(*tokens, first=SIZE, **options):
    """An added_tokens_decoder."""
    entries = {str(first + k): dict(content=text) | options for k, text in enumerate(tokens)}
    return dict(added_tokens_decoder=entries)


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """By name, a folder with nothing but the files of a vocabulary."""
    root = tmp_path_factory.mktemp("vocabularies")
    lines = [line for line in (ROOT / "LICENSE").read_text().splitlines() if line]
    lines += ["  12345  6"] * 50
    for name in (*PIECES, "two-files", "bytes", "llama-json"):
        (root / name).mkdir()
    for name, options in PIECES.items():
        with (root / name / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(lines),
                model_writer=file,
                vocab_size=SIZE,
                num_threads=1,
                minloglevel=2,
                **options,
            )
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(lines, SIZE, special_tokens=["<|endoftext|>", "<s>"])
    bpe.save_model(str(root / "two-files"))
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    bpe.save(str(root / "bytes" / "tokenizer.json"))

    llama = LlamaTokenizer.from_pretrained(root / "llama", add_bos_token=True)
    saved = json.loads(llama.backend_tokenizer.to_str())
    replace = dict(type="Replace", pattern=dict(String=" "), content="▁")
    steps = [dict(type="Prepend", prepend="▁"), replace]
    saved |= dict(normalizer=dict(type="Sequence", normalizers=steps), pre_tokenizer=None)
    (root / "llama-json" / "tokenizer.json").write_text(json.dumps(saved))
    return root


def model_folder(folder, family, **settings):
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=SIZE + 16)
    if family != "gpt2":
        sizes |= dict(intermediate_size=8, num_key_value_heads=2)
    sizes |= dict(bos_token_id=None, eos_token_id=0)
    config = AutoConfig.for_model(family, **sizes | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def assert_as_auto_tokenizer(bevatron, tmp_path, folder, *flags):
    oracle = AutoTokenizer.from_pretrained(folder)
    assert_preprocessed(bevatron, tmp_path, TEXTS, oracle.encode, oracle.eos_token_id, *flags)
    return oracle


def assert_export_agrees(bevatron, tmp_path, folder, encode, eod, *flags, texts=TEXTS):
    """By way of a native checkpoint, as after training. Both readers of the export agree."""
    native = convert(bevatron, folder, tmp_path / "native", "native", *flags)
    out = convert(bevatron, native, tmp_path / "export", "hf")
    exported = AutoTokenizer.from_pretrained(out)
    for text in texts:
        assert exported.encode(text) == encode(text), ascii(text)
    assert exported.eos_token_id == eod
    assert_preprocessed(bevatron, tmp_path, texts, encode, eod, "--load", out)


LLAMA = dict(tokenizer_class="LlamaTokenizer")
GPT2 = dict(tokenizer_class="GPT2Tokenizer")
GENERIC = dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="<|endoftext|>")
CHATML = listed("<|im_end|>", "<|im_start|>", special=True) | dict(eos_token="<|im_end|>")
OLDER_FILES = {
    "added_tokens.json": {"<tool>": SIZE + 1, "<|im_end|>": SIZE},
    "special_tokens_map.json": dict(
        eos_token="<|im_end|>",
        mask_token=dict(content="<mask>", lstrip=True, normalized=False),
        additional_special_tokens=["<extra>"],
    ),
}

# Name: the vocabulary, the model's type, tokenizer_config.json, and any other files.
FOLDERS = {
    "pieces-alone": ("llama", "llama", None),
    "pieces-llama": ("llama", "llama", LLAMA | CHATML | dict(add_bos_token=True)),
    "pieces-legacy": ("llama", "llama", LLAMA | CHATML | dict(legacy=True, add_eos_token=True)),
    "pieces-no-space": ("llama", "llama", LLAMA | dict(add_prefix_space=False, pad_token="<pad>")),
    "pieces-older-files": ("llama", "llama", LLAMA, OLDER_FILES),
    "pieces-split": ("llama", "llama", LLAMA | CHATML | dict(split_special_tokens=True)),
    "pieces-code": ("llama", "llama", dict(tokenizer_class="CodeLlamaTokenizer")),
    "pieces-mistral": ("llama", "mistral", LLAMA | CHATML | dict(add_bos_token=True)),
    "pieces-mistral-new": ("llama", "mistral", LLAMA | dict(legacy=False), OLDER_FILES),
    "symbols-llama": ("symbols", "llama", LLAMA),
    "symbols-generic": ("symbols", "mistral", LLAMA | CHATML),
    "symbols-renamed": ("symbols", "mistral", LLAMA | listed("<extra>", first=3, special=True)),
    "unigram": ("unigram", "llama", GENERIC | CHATML),
    "json-llama": ("llama-json", "llama", LLAMA | dict(add_bos_token=False)),
    "json-llama-legacy": ("llama-json", "llama", LLAMA | dict(legacy=True)),
    "json-mistral": ("llama-json", "mistral", LLAMA | dict(eos_token="</s>", legacy=False)),
    "bytes-generic": ("bytes", "llama", GENERIC | dict(add_prefix_space=True), OLDER_FILES),
    "bytes-gap": ("bytes", "llama", GENERIC | listed("<tool>", first=SIZE + 5, rstrip=True)),
    "bytes-extra": ("bytes", "llama", GENERIC | dict(extra_special_tokens=dict(x_token="<own>"))),
    "bytes-named-llama": ("bytes", "llama", GENERIC | LLAMA),
    "bytes-gpt2": ("bytes", "llama", GPT2 | dict(add_prefix_space=True)),
    "bytes-by-model": ("bytes", "gpt2", None),
    "bytes-qwen2": ("bytes", "qwen2", GENERIC | dict(additional_special_tokens=["<extra>"])),
    "bytes-neox": ("bytes", "llama", dict(tokenizer_class="GPTNeoXTokenizerFast")),
    "two-files-gpt2": ("two-files", "gpt2", dict(add_bos_token=True), OLDER_FILES),
    "two-files-qwen2": ("two-files", "qwen2", dict(tokenizer_class="Qwen2Tokenizer") | CHATML),
}


def make_folder(tmp_path, vocabularies, name, **model):
    vocabulary, family, settings, *others = FOLDERS[name]
    if family == "mistral":
        model |= dict(sliding_window=None)  # So that it is exported as a LLaMA.
    folder = model_folder(tmp_path / "model", family, **model)
    shutil.copytree(vocabularies / vocabulary, folder, dirs_exist_ok=True)
    files = {"tokenizer_config.json": settings} if settings else {}
    for file, contents in (files | dict(*others)).items():
        (folder / file).write_text(json.dumps(contents))
    return folder


@pytest.mark.parametrize("name", FOLDERS)
def test_a_folder_and_its_export(bevatron, tmp_path, vocabularies, name):
    folder = make_folder(tmp_path, vocabularies, name)
    oracle = assert_as_auto_tokenizer(bevatron, tmp_path, folder, "--load", folder)
    assert_export_agrees(bevatron, tmp_path, folder, oracle.encode, oracle.eos_token_id)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
@pytest.mark.parametrize("name", ["pieces-llama", "json-llama", "bytes-gpt2", "two-files-gpt2"])
def test_a_tokenizer_keeps_its_rules_beside_another_model(
    bevatron, tmp_path, vocabularies, name, family
):
    source = make_folder(tmp_path, vocabularies, name)
    oracle = AutoTokenizer.from_pretrained(source)
    model = model_folder(tmp_path / "other", family)
    flags = ("--tokenizer-model", source)
    assert_export_agrees(bevatron, tmp_path, model, oracle.encode, oracle.eos_token_id, *flags)


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "FacebookAI/roberta-base",
    ],
)
def test_published_folders(bevatron, tmp_path, name):
    folder = download(name, "config.json", "*token*.json", "vocab.json", "merges.txt")
    flags = ("--tokenizer-type HuggingFaceTokenizer --tokenizer-model", folder)
    assert_as_auto_tokenizer(bevatron, tmp_path, folder, *flags)


def stops_of(folder):
    return json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize(
    "text, stops", [("", [0, SIZE]), ('{"eos_token_id": 7, "max_time": Infinity}', [7, 0, SIZE])]
)
def test_settings_that_only_python_reads(bevatron, tmp_path, vocabularies, text, stops):
    folder = make_folder(tmp_path, vocabularies, "pieces-llama")
    (folder / "generation_config.json").write_text(text)
    odd = dict(model_max_length=float("inf"), x=[float("nan"), -float("inf")], pad_token='"NaN')
    (folder / "tokenizer_config.json").write_text(json.dumps(LLAMA | CHATML | odd))
    oracle = assert_as_auto_tokenizer(bevatron, tmp_path, folder, "--load", folder)
    assert_export_agrees(bevatron, tmp_path, folder, oracle.encode, oracle.eos_token_id)
    assert stops_of(tmp_path / "export") == stops


def test_stop_ids_go_with_the_vocabulary_and_not_its_class(bevatron, tmp_path, vocabularies):
    folder = make_folder(tmp_path, vocabularies, "pieces-llama", eos_token_id=[SIZE, 293])
    own = ("--tokenizer-type Llama2Tokenizer --tokenizer-model", folder / "tokenizer.model")
    native = convert(bevatron, folder, tmp_path / "native", "native", *own)
    assert stops_of(convert(bevatron, native, tmp_path / "out", "hf")) == [SIZE, 293, 2]
    run = ("generate --json --prompt a --tokens 1 --load", folder)
    assert "eos_token_id" not in bevatron(*run, *own).stderr

    other = (own[0], vocabularies / "symbols" / "tokenizer.model")
    assert f"eos_token_id {SIZE}, 293" in bevatron(*run, *other).stderr
    native = convert(bevatron, folder, tmp_path / "other", "native", *other)
    assert "293" not in json.dumps(read_native(native)[0].get("declared_ids"))


def test_a_tokenizer_that_cannot_be_used_is_not_converted(bevatron, tmp_path, vocabularies):
    folder = make_folder(tmp_path, vocabularies, "bytes-gpt2")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "CodeGenTokenizer"}')
    assert "CodeGenTokenizer" in refusal(bevatron, folder, tmp_path / "out")
    convert(bevatron, folder, tmp_path / "out", "native", "--tokenizer-type ByteTokenizer")


def test_a_text_that_code_llama_would_rearrange_is_refused(bevatron, tmp_path, vocabularies):
    folder = make_folder(tmp_path, vocabularies, "pieces-code")
    run = ("generate --json --prompt f(<FILL_ME>) --tokens 1 --load", folder)
    assert "<FILL_ME>" in bevatron(*run, status=1).stderr
    oracle = AutoTokenizer.from_pretrained(folder)
    way_out = "▁<PRE> a▁<SUF> b▁<MID>"
    texts, flags = [*TEXTS, way_out], ("--load", folder)
    assert_preprocessed(bevatron, tmp_path, texts, oracle.encode, oracle.eos_token_id, *flags)
    assert oracle.encode(way_out) == oracle.encode("a<FILL_ME>b")  # That changes the oracle.
    settings = dict(tokenizer_class="CodeLlamaTokenizer", fill_token=None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    bevatron(*run)


@pytest.mark.parametrize("name", ["empty", "infinite", "nested"])
def test_a_folder_that_the_first_release_copied(bevatron, tmp_path, name):
    """See tests/fixtures/releases/make_folders."""
    archive = ROOT / "tests/fixtures/releases/0.1.0-folders.tar.gz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    bevatron("generate --json --prompt a --tokens 1 --load", tmp_path / name)
    out = convert(bevatron, tmp_path / name, tmp_path / "out", "hf")
    assert AutoTokenizer.from_pretrained(out).eos_token_id == 256


def marked_ids(pieces, text):
    """As Megatron's SentencePieceTokenizer, for a model with a start and an end but no pad."""
    markers = {"<s>": 1, "</s>": 2}
    markers |= {f"<{m}>": SIZE + k for k, m in enumerate(["CLS", "SEP", "EOD", "MASK", "PAD"])}
    for marker, id in markers.items():
        if marker in text:
            before, _, after = text.partition(marker)
            return [*marked_ids(pieces, before), id, *marked_ids(pieces, after)]
    return pieces.encode(text)


@pytest.mark.parametrize("vocabulary", PIECES)
@pytest.mark.parametrize("kind", ["GPTSentencePiece", "Llama2", "SentencePiece"])
def test_megatrons_sentencepiece_classes(bevatron, tmp_path, vocabularies, vocabulary, kind):
    file = vocabularies / vocabulary / "tokenizer.model"
    pieces = sentencepiece.SentencePieceProcessor(str(file))
    encode, eod = {
        "GPTSentencePiece": (pieces.encode, 2),
        "Llama2": (lambda text: [1, *pieces.encode(text)], 2),
        "SentencePiece": (lambda text: marked_ids(pieces, text), SIZE + 2),
    }[kind]
    flags = (f"--tokenizer-type {kind}Tokenizer --tokenizer-model", file)
    assert_preprocessed(bevatron, tmp_path, TEXTS, encode, eod, *flags)

    # transformers always takes the spelling of a token that has a role for that token.
    texts = [text for text in TEXTS if not any(s in text for s in ("<s>", "</s>", "<unk>"))]
    model = model_folder(tmp_path / "model", "llama")
    assert_export_agrees(bevatron, tmp_path, model, encode, eod, *flags, texts=texts)
