"""`preprocess` gives the ids of Hugging Face's tokenizers and of SentencePiece."""

import json
from functools import partial

import pytest
import sentencepiece
from downloads import download
from tokenizer_support import assert_preprocessed, awkward_texts
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")


@pytest.fixture(scope="module")
def texts():
    return awkward_texts(3000)


@pytest.fixture
def check(bevatron, tmp_path):
    return partial(assert_preprocessed, bevatron, tmp_path)


@pytest.fixture
def check_json(check, texts, tmp_path):
    """Saves a Hugging Face tokenizer, and compares with what its library loads from the file."""

    def run(tokenizer, eos, edit=lambda _: None):
        saved = json.loads(tokenizer.to_str())
        edit(saved)
        (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
        oracle = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        flags = ["--tokenizer-type HuggingFaceTokenizer --tokenizer-model", tmp_path]
        check(texts, encoder(oracle), oracle.token_to_id(eos), *flags)

    return run


def encoder(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def model_file(model, name):
    return download(model, name) / name


def published(model):
    return Tokenizer.from_file(str(model_file(model, "tokenizer.json")))


def gpt2_flags():
    vocab, merges = (model_file("openai-community/gpt2", n) for n in ("vocab.json", "merges.txt"))
    return ["--tokenizer-type GPT2BPETokenizer --vocab-file", vocab, "--merge-file", merges]


def test_gpt2_files(check, texts):
    oracle = published("openai-community/gpt2")
    oracle.encode_special_tokens = True  # As ordinary text.
    check(texts, encoder(oracle), 50256, *gpt2_flags())


def test_gpt2_classes_every_character_alike(check):
    """A contraction is cut off after a letter or digit, but its quote joins other signs."""
    points = [*range(0xD800), *range(0xF900, 0x20000), *range(0x2A000, 0x34000, 7)]
    texts = [
        "".join(f"{chr(point)}'s  {chr(point)}" for point in points[at : at + 64])
        for at in range(0, len(points), 64)
    ]
    check(texts, encoder(published("openai-community/gpt2")), 50256, *gpt2_flags())


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizer_json(check_json, model):
    check_json(published(model), "<|endoftext|>")


def split_then_bytes(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), bytes_only])


def trained(texts, model, normalizer, pre_tokenizer, **options):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    tokenizer.train_from_iterator(texts[:300], trainer)
    tokenizer.add_special_tokens(["<s>", "</s>", AddedToken("<mask>", lstrip=True, rstrip=True)])
    tokenizer.add_tokens(["<tool>", "<tool>x", "<to"])
    return tokenizer


@pytest.mark.parametrize(
    "normalizer, pre_tokenizer, ignore_merges",
    [
        pytest.param(None, split_then_bytes(Regex(LLAMA3_PATTERN)), True, id="llama3"),
        pytest.param(normalizers.NFC(), split_then_bytes(Regex(QWEN2_PATTERN)), False, id="qwen2"),
        pytest.param(normalizers.NFKC(), pre_tokenizers.ByteLevel(), False, id="prefix-space"),
        pytest.param(None, split_then_bytes("."), False, id="literal-split"),
    ],
)
def test_byte_level_bpe(check_json, texts, normalizer, pre_tokenizer, ignore_merges):
    def lose_merges(saved):  # So that some tokens can only be had by ignoring merges.
        saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"][:-300]]

    model = models.BPE(ignore_merges=ignore_merges)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = trained(texts, model, normalizer, pre_tokenizer, initial_alphabet=alphabet)
    check_json(tokenizer, "</s>", lose_merges)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_what_a_split_does_with_its_matches(check_json, texts, behavior, invert):
    """The merges are learnt across the cuts, so that a wrong cut shows."""
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = trained(texts, models.BPE(), None, bytes_only, initial_alphabet=alphabet)
    split = pre_tokenizers.Split(Regex(r"[\sa-e]|\p{N}+"), behavior, invert)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_only])
    check_json(tokenizer, "</s>")


@pytest.mark.parametrize("spelling", ["normalizer", "first", "always", "never", "split"])
@pytest.mark.parametrize("merges_span_words", [False, True])
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_sentencepiece_style_bpe(check_json, texts, spelling, merges_span_words, byte_fallback):
    def add_byte_pieces(saved):
        vocab = saved["model"]["vocab"]
        vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
        for token in saved["added_tokens"]:
            token["id"] = vocab.setdefault(token["content"], len(vocab))

    model = models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback)
    words = pre_tokenizers.Metaspace(split=not merges_span_words)
    tokenizer = trained(texts, model, None, words, special_tokens=["<unk>"], limit_alphabet=120)
    if spelling == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = None
    elif spelling == "split":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spelling, split=False)
    check_json(tokenizer, "</s>", add_byte_pieces)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece(check, texts, tmp_path, kind):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:500]),
        model_prefix=str(tmp_path / "pieces"),
        model_type=kind,
        vocab_size=700,
        hard_vocab_limit=False,
        byte_fallback=kind == "bpe",
        num_threads=1,
        minloglevel=2,
    )
    model = tmp_path / "pieces.model"
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(model))
    flags = ["--tokenizer-type GPTSentencePieceTokenizer --tokenizer-model", model]
    check(texts, oracle.encode, oracle.eos_id(), *flags)
