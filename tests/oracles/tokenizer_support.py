"""What the tokenizer tests share: awkward texts, and the ids that `preprocess` gives them."""

import json
import random
import struct

import numpy as np

PROSE = [
    "It's the tokenizer's job, isn't it? WE'LL see; they'D say I'm 12345 years old (3.14%).",
    "Größere Übungen für Straßenbahnen, déjà vu, cafe\u0301, A\u030angstro\u0308m, İstanbul, ﬁn.",
    "Съешь ещё этих мягких булок. Γαζίες καὶ μυρτιές. שלום עולם. مرحبًا بالعالم ١٢٣٤",
    "今天天气很好。東京タワーへ行きます！ 한국어 \u1112\u1161\u11ab สวัสดีครับ नमस्ते दुनिया १२३",
    "👩‍👩‍👧‍👦 🇳🇴 👍🏽 ❤️ 🫨 ½ Ⅷ ² 𝟗 ①",
    "def f(x):\n\tif x  >=  10:\r\n\r\n        return  {'a': [1,22,333,4444]}   \n\n\n",
    " \u00a0a\u1680b\u180e c\u2003\u2028d \u200b\u3000e\u0085\x0b\x0c\x1c \x1ff\ufeff\x00g ▁ ▁▁h ",
    "Unicode 15 and 16: a\U00011f04b 1\U00011f501 x\U0002ebf0 \U00010d4a's \u1c89\U0001ccf0!",
    "<|endoftext|> a<s>b </s> c</s></s>  <|im_start|>user <mask>  d <tool> <tool>x<too",
]


def awkward_texts(count):
    """The prose, seeded collages of it, and long runs of one kind of character."""
    rng = random.Random(0)
    joined = "".join(PROSE)
    starts = range(len(joined))
    collages = [
        "".join(joined[at : at + rng.randint(1, 16)] for at in rng.choices(starts, k=k % 12 + 1))
        for k in range(count)
    ]
    return [*PROSE, *collages, " ", "\n", "</s>", "ab" * 20000, " " * 5000 + "x", "7" * 5000]


def assert_preprocessed(bevatron, folder, texts, encode, eod, *flags):
    """Asserts that `preprocess` turns each text into encode(text) and `eod`."""
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    output = ["--output-prefix", folder / "out", "--append-eod --overwrite"]
    bevatron("preprocess --input", corpus, *output, *flags)
    empty = encode("")
    expected = [(text, [*ids, eod]) for text in texts if (ids := encode(text)) != empty]
    found = read_sequences(folder / "out_text_document")
    for (text, ids), ours in zip(expected, found, strict=True):
        assert ours == ids, ascii(text[:200])


def read_sequences(prefix):
    index = prefix.with_suffix(".idx").read_bytes()
    dtype_code, count = struct.unpack_from("<BQ", index, 17)
    lengths = np.frombuffer(index, "<i4", count, 34)
    tokens = np.fromfile(prefix.with_suffix(".bin"), {4: "<i4", 8: "<u2"}[dtype_code])
    return [ids.tolist() for ids in np.split(tokens, np.cumsum(lengths)[:-1])]
