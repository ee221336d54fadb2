"""The tokenizers of today's families give the ids of AutoTokenizer, and so do their exports.

Where a published one cannot be had, its stages and settings stand over a vocabulary trained here.
"""

import json
import shutil

import pytest
import sentencepiece
from checkpoint_support import convert
from downloads import download
from test_auto_tokenizer import ROOT, TEXTS, model_folder
from tokenizer_support import PROSE, assert_preprocessed
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

ALL_TEXTS = [
    *TEXTS,
    "<|user|>\n Hi<|end|>\n\n<|assistant|> a </s> b <|im_start|> c <|im_sep|>\td <|im_end|>\n",
    "<bos><start_of_turn>user\n\n\n<b> </b>   x<end_of_turn>\n<start_of_image> <think>\n</think>",
    "a> </b>  </c> d >",
    "> </" * 40 + " a b",
]
LINES = [*(ROOT / "LICENSE").read_text().splitlines(), *PROSE[:6] * 5]
CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, TAIL = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    f"{LEAD}{UPPER}*{LOWER}+{TAIL}|{LEAD}{UPPER}+{LOWER}*{TAIL}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
END = dict(eos_token="<|endoftext|>")


def special(*texts, **options):
    return [AddedToken(text, special=True, normalized=False, **options) for text in texts]


def of_bytes(first_stage, added, use_regex=False):
    """Its merges are learnt across all cuts, so that a wrong cut shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(LINES, trainer)
    last_stage = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first_stage, last_stage])
    tokenizer.add_tokens([*special("<|endoftext|>"), *added])
    return tokenizer


def of_matches(pattern, added=()):
    return of_bytes(pre_tokenizers.Split(Regex(pattern), "removed", invert=True), added)


def of_pieces(first_tokens, added, merges=()):
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=500, limit_alphabet=120, show_progress=False)
    words.train_from_iterator([*LINES, "</>" * 99], trainer)
    learnt = json.loads(words.to_str())["model"]
    merges = [*merges, *map(tuple, learnt["merges"])]
    tokens = [*first_tokens, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    tokens += ["".join(merge) for merge in merges]
    ids = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    model = models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.add_tokens(added)
    return tokenizer


def gemma():
    marks = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    runs = ["<mask>", "\n", "\n\n", "▁▁", "▁▁▁", "<b>", "</b>"]
    added = [*special(*marks), *(AddedToken(text, normalized=False) for text in runs)]
    tokenizer = of_pieces(marks + runs, added, [("<", "/"), ("▁", "</"), (">", "▁</"), ("▁", "▁")])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    return tokenizer


def phi3():
    added = [*special("<unk>", "<s>"), AddedToken("</s>", rstrip=True, normalized=False)]
    added += special("<|endoftext|>") + special("<|assistant|>", "<|end|>", "<|user|>", rstrip=True)
    tokenizer = of_pieces(["<unk>", "<s>", "</s>"], added)
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


def qwen():
    thoughts = [AddedToken(text, normalized=False) for text in ("<think>", "</think>")]
    return of_matches(CL100K, special("<|im_start|>", "<|im_end|>") + thoughts)


def phi4():
    marks = special("<|im_start|>", "<|im_end|>", "<|im_sep|>", lstrip=True, rstrip=True)
    return of_matches(CL100K, marks)


def phi4_mini():
    return of_matches(O200K, special("<|assistant|>", "<|end|>", "<|user|>", rstrip=True))


def granite3():
    return of_bytes(pre_tokenizers.Digits(individual_digits=True), [], use_regex=True)


def deepseek():
    """Cuts at digits, then at Chinese and Japanese, and then at words."""
    patterns = [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
    tokenizer = of_matches(CL100K, [AddedToken("<think>", normalized=True)])
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last_stage = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, last_stage])
    tokenizer.normalizer = normalizers.Sequence([])
    return tokenizer


def with_whole_words(pattern):
    """As in GLM and gpt-oss, a word of the vocabulary is taken without merging."""
    tokenizer = of_bytes(pre_tokenizers.Split(Regex(pattern), "isolated"), special("<|end|>"))
    tokenizer.model.ignore_merges = True
    return tokenizer


def named(name, **settings):
    return dict(tokenizer_class=name, **settings)


IMAGE_MARK = dict(extra_special_tokens=dict(boi_token="<start_of_image>"), add_bos_token=True)
QWEN = named("Qwen2Tokenizer", eos_token="<|im_end|>", bos_token=None, unk_token=None)
# Name: the model's type, its tokenizer.json, and its tokenizer_config.json.
FOLDERS = {
    "gemma2": ("gemma2", gemma, named("GemmaTokenizer")),
    "gemma3": ("gemma3", gemma, named("GemmaTokenizerFast", **IMAGE_MARK)),
    "gemma3-by-model": ("gemma3_text", gemma, {}),
    "gemma3-generic": ("gemma3_text", gemma, named("TokenizersBackend", eos_token="<eos>")),
    "gemma-over-phi3": ("gemma2", phi3, named("GemmaTokenizer")),
    "phi3": ("phi3", phi3, named("LlamaTokenizer", legacy=False, **END)),
    "phi4": ("phi3", phi4, named("GPT2Tokenizer", eos_token="<|im_end|>")),
    "phi4-mini": ("phi3", phi4_mini, named("GPT2Tokenizer", **END)),
    "olmo2": ("olmo2", lambda: of_matches(CL100K), named("GPT2Tokenizer", **END)),
    "olmo3": ("olmo3", lambda: of_matches(CL100K), named("GPT2Tokenizer", **END)),
    "granite": ("granite", granite3, named("GPT2Tokenizer", **END)),
    "qwen3": ("qwen3", qwen, QWEN),
    "qwen3_5": ("qwen3_5", qwen, QWEN),
    "qwen3_5-text-declared": ("qwen3_5_text", qwen, QWEN),
    "qwen3_5-text-by-model": ("qwen3_5_text", qwen, {}),
    "qwen3_5_moe-text": ("qwen3_5_moe_text", qwen, QWEN),
    "deepseek_v3": ("deepseek_v3", deepseek, named("LlamaTokenizerFast", legacy=True, **END)),
    "glm4_moe": ("glm4_moe", lambda: with_whole_words(CL100K), named("PreTrainedTokenizer", **END)),
    "gpt_oss": (
        "gpt_oss",
        lambda: with_whole_words(O200K),
        named("PreTrainedTokenizerFast", **END),
    ),
    "olmoe": ("olmoe", granite3, named("GPTNeoXTokenizer")),
}


def assert_agrees_and_survives(bevatron, tmp_path, folder):
    """The export is beside a LLaMA, for which AutoTokenizer would choose another class."""
    oracle = AutoTokenizer.from_pretrained(folder)
    flags = ("--tokenizer-model", folder)
    assert_preprocessed(bevatron, tmp_path, ALL_TEXTS, oracle.encode, oracle.eos_token_id, *flags)
    model = model_folder(tmp_path / "model", "llama", vocab_size=len(oracle))
    native = convert(bevatron, model, tmp_path / "native", "native", *flags)
    exported = AutoTokenizer.from_pretrained(convert(bevatron, native, tmp_path / "out", "hf"))
    assert exported.eos_token_id == oracle.eos_token_id
    for text in ALL_TEXTS:
        ids = oracle.encode(text)
        assert exported.encode(text) == ids, ascii(text)
        assert exported.decode(ids) == oracle.decode(ids), ascii(text)


def make_folder(folder, model_type, settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(dict(model_type=model_type)))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("name", FOLDERS)
def test_a_family(bevatron, tmp_path, name):
    model_type, make, settings = FOLDERS[name]
    folder = make_folder(tmp_path / "source", model_type, settings)
    make().save(str(folder / "tokenizer.json"))
    assert_agrees_and_survives(bevatron, tmp_path, folder)


def test_gemma_with_only_its_sentencepiece_model(bevatron, tmp_path):
    folder = make_folder(tmp_path / "source", "gemma2", named("GemmaTokenizer", add_bos_token=True))
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=440,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<start_of_turn>", "\n", "▁▁"],
        **dict(pad_id=0, eos_id=1, bos_id=2, unk_id=3, bos_piece="<bos>", eos_piece="<eos>"),
        minloglevel=2,
    )
    shutil.copy(tmp_path / "pieces.model", folder / "tokenizer.model")
    assert_agrees_and_survives(bevatron, tmp_path, folder)


@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"]
)
def test_a_published_one(bevatron, tmp_path, name):
    folder = download(name, "config.json", "*token*.json", "vocab.json", "merges.txt")
    assert_agrees_and_survives(bevatron, tmp_path, folder)
