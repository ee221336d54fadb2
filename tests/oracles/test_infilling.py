"""--fim-data: each sample is taken apart again, and compared with transformers' ids."""

import json
import re

import pytest
from chat_support import save_tokenizer
from tokenizers.processors import TemplateProcessing

MARKERS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<file>"]
TEXT = "The ship sails north, señor, and the tide turns at noon ⛵"
CUT = re.compile("<fim_prefix>(.*)<fim_suffix>(.*)<fim_middle>(.*)")


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer", MARKERS, merges=40)


@pytest.fixture
def documents(bevatron, tmp_path, tokenizer):
    """The ids of the documents that lie whole inside a sample, in a corpus of one text."""

    def read(text, flags):
        (tmp_path / "a.jsonl").write_text((json.dumps({"text": text}) + "\n") * 300)
        named = ["--tokenizer-model", tmp_path / "tokenizer"]
        prefix = ["--output-prefix", tmp_path / "a"]
        bevatron(
            "preprocess --append-eod --overwrite --input", tmp_path / "a.jsonl", *prefix, *named
        )
        run = "batches --json --seq-length 1024 --micro-batch-size 64 --train-iters 1 --split 1"
        data = ["--data-path", tmp_path / "a_text_document"]
        rows = json.loads(bevatron(run, *data, *named, "--fim-data", flags).stdout)["tokens"]
        assert {len(row) for row in rows} == {1024}
        found = []
        for row in rows:
            ends = [at for at, token in enumerate(row) if token == tokenizer.eos_token_id]
            found += [row[begin + 1 : end] for begin, end in zip(ends, ends[1:], strict=False)]
        return found

    return read


@pytest.mark.parametrize("suffix_first", [False, True])
def test_a_document_is_cut_between_characters_and_tokenized_anew(
    documents, tokenizer, suffix_first
):
    def arranged(start, end):
        prefix, middle, suffix = map(tokenizer.encode, (TEXT[:start], TEXT[start:end], TEXT[end:]))
        p, m, s = tokenizer.convert_tokens_to_ids(MARKERS[:3])
        if suffix_first:
            return (p, s, *suffix, m, *prefix, *middle)
        return (p, *prefix, s, *suffix, m, *middle)

    places = range(len(TEXT) + 1)
    cuts = {arranged(start, end): (start, end) for end in places for start in range(end + 1)}
    found = documents(TEXT, f"--fim-rate 1 --fim-spm-rate {int(suffix_first)}")
    chosen = [cuts[tuple(ids)] for ids in found]
    assert len(chosen) > 1000
    assert sum(end for _, end in chosen) / len(chosen) == pytest.approx(len(TEXT) * 2 / 3, abs=2)
    if not suffix_first:
        assert {place for cut in chosen for place in cut} == set(places)


def test_the_rates_are_shares_of_documents_and_of_fragments(documents, tokenizer):
    texts = tokenizer.batch_decode(documents(TEXT, "--fim-rate 0.3 --fim-spm-rate 0.8"))
    cut = [text for text in texts if text != TEXT]
    assert len(cut) / len(texts) == pytest.approx(0.3, abs=0.04)
    suffix_first = sum(text.startswith("<fim_prefix><fim_suffix>") for text in cut)
    assert suffix_first / len(cut) == pytest.approx(0.8, abs=0.06)

    flags = "--fim-rate 0.8 --fim-spm-rate 0 --fim-split-sample <file> --fim-fragment-rate 0.5"
    found = documents("# one<file>two<file>three", flags + " --fim-no-prefix #")
    files = [text.split("<file>") for text in tokenizer.batch_decode(found)]
    assert {first for first, _, _ in files} == {"# one"}
    assert {CUT.sub(r"\1\3\2", last) for _, _, last in files} == {"three"}
    both = sum(second != "two" and third != "three" for _, second, third in files)
    assert both / len(files) == pytest.approx(0.8 * 0.5 * 0.5, abs=0.025)


def test_a_special_token_is_neither_cut_nor_lost(documents, tokenizer, tmp_path):
    start = [("<BOS>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<BOS> $A", None, start)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    found = documents("a<file>b", "--fim-rate 1 --fim-spm-rate 0")
    texts = tokenizer.batch_decode(found)
    assert all(text.startswith("<BOS><fim_prefix>") for text in texts)
    assert {CUT.sub(r"\1\3\2", text) for text in texts} == {"<BOS>a<file>b"}
    assert all(tokenizer.convert_tokens_to_ids("<file>") in ids for ids in found)
