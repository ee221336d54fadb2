"""The embeddings and neighbours of `bevatron retro` are those of transformers and of NumPy."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from downloads import download
from safetensors.numpy import load_file

TEXTS = [
    "The particle accelerator was built in Berkeley in 1954.",
    "Don't panic: it's only 3.14159… (approximately), isn't it?!",
    "Café naïve Ångström İstanbul ÀÉÎÕÜ straße ΟΔΥΣΣΕΥΣ ǅ ﬁne",
    "中文和日本語のテキスト, 한국어 텍스트; русский текст, العربية, हिन्दी",
    "tabs\tand\r\nlines\u00a0no\u200bbreak\u2028soft\u00adhyphen \x01\x7f\x85 \ue000 \ufffd end",
    "emoji 🙂👍🏽 and math ∑ ≤ ± € $5 #tag @user a_b `code` ^ ~ |",
    "a [SEP] b [MASK] c[UNK]d [sep] [CLS",
    "x" * 100 + " " + "y" * 101 + " pneumonoultramicroscopicsilicovolcanoconiosis",
    "word " * 400,
    "?",
]


@pytest.fixture(scope="module")
def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return download(name, "*.json", "vocab.txt", "model.safetensors")


def build(bevatron, folder, texts, *flags):
    """Builds a project from `texts`, and returns the embeddings of its chunks."""
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    bytes_flag = "--tokenizer-type ByteTokenizer"
    files = ["--input", folder / "texts.jsonl", "--output-prefix", folder / "data"]
    bevatron("preprocess --append-eod", bytes_flag, *files)
    data = ["--data-path", folder / "data_text_document", "--split 1,0,0", bytes_flag]
    bevatron("retro build --threads 1 --retro-project-dir", folder / "project", *data, *flags)
    blocks = sorted((folder / "project/retrieval/embeddings").iterdir())
    return np.concatenate([load_file(block)["embeddings"] for block in blocks])


def embed_whole(bevatron, folder, model, *flags):
    return build(
        bevatron, folder, TEXTS, "--retro-chunk-length 4096 --retro-embedder", model, *flags
    )


@torch.no_grad()
def last_states(folder, max_length=256):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    encoded = [tokenizer(text, truncation=True, max_length=max_length).input_ids for text in TEXTS]
    return [model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in encoded]


def assert_close(ours, theirs):
    difference = np.abs(ours - np.stack(theirs)).max(axis=1)
    print(f"largest difference: {difference.max():.1e}")
    assert difference.max() < 1e-4, difference


def test_minilm_is_pooled_as_sentence_transformers_does(bevatron, minilm, tmp_path):
    means = [states.mean(axis=0) for states in last_states(minilm)]
    assert_close(embed_whole(bevatron, tmp_path, minilm), [m / np.linalg.norm(m) for m in means])


def test_minilm_is_pooled_as_megatron_does(bevatron, minilm, tmp_path):
    ours = embed_whole(bevatron, tmp_path, minilm, "--retro-bert-pooling words")
    assert_close(ours, [states[1:-1].mean(axis=0) for states in last_states(minilm)])


@pytest.mark.parametrize("kind", ["cased_bert_with_head", "distilbert", "old_bert"])
def test_other_encoders(bevatron, minilm, tmp_path, kind):
    torch.manual_seed(0)
    common = {"vocab_size": 30522, "max_position_embeddings": 64, "initializer_range": 0.3}
    if kind == "distilbert":
        config = transformers.DistilBertConfig(
            dim=24, n_layers=2, n_heads=3, hidden_dim=40, **common
        )
        model = transformers.DistilBertForMaskedLM(config).to(torch.bfloat16)
    else:
        sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.BertConfig(
            intermediate_size=40, hidden_act="gelu_new", **sizes, **common
        )
        model = transformers.BertForPreTraining(config)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    folder = tmp_path / "model"
    model.save_pretrained(folder)
    shutil.copy(minilm / "vocab.txt", folder)
    options = {"do_lower_case": kind != "cased_bert_with_head"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    expected = [states[1:-1].mean(axis=0) for states in last_states(folder, 64)]
    if kind == "old_bert":
        (folder / "model.safetensors").unlink()
        state = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
            for name, weight in model.state_dict().items()
        }
        torch.save(state, folder / "pytorch_model.bin")
    assert_close(embed_whole(bevatron, tmp_path, folder), expected)


def test_neighbours_are_the_nearest_chunks_of_other_documents(bevatron, tmp_path):
    # With its end token each document is one sample, so each query is a chunk of the database.
    random = np.random.default_rng(0)
    words = random.choice(["ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen"], (50, 16))
    texts = [" ".join(row) for row in words]
    vectors = build(bevatron, tmp_path, texts, "--retro-chunk-length 16 --retro-block-size 64")
    run = ["--retro-project-dir", tmp_path / "project", "--micro-batch-size 4"]
    bevatron("retro query --seq-length 64 --train-iters 10 --eval-iters 0 --threads 1", *run)
    lines = bevatron("batches --json --retro-add-retriever", *run).stdout.splitlines()
    chunks = [list(text.encode()) + [256] for text in texts]
    chunks = np.array(chunks).reshape(200, 16)
    (stored,) = (tmp_path / "project/retrieval/neighbours").glob("train-*/*.safetensors")
    stored = load_file(stored)["neighbours"]
    assert stored.shape == (40, 4, 20)

    rows = [
        row
        for batch in map(json.loads, lines)
        for row in zip(batch["tokens"], batch["neighbor_tokens"], strict=True)
    ]
    for sample, ((tokens, neighbours), ids) in enumerate(zip(rows, stored, strict=True)):
        document = texts.index(bytes(tokens[:63]).decode())
        for chunk in range(4):
            distances = ((vectors - vectors[4 * document + chunk]) ** 2).sum(axis=1)
            distances[4 * document : 4 * document + 4] = np.inf
            # The document of the last label is excluded too, which can move up four more.
            assert np.all(distances[ids[chunk]] <= np.sort(distances)[4:24] + 1e-5), sample
            assert np.all(np.diff(distances[ids[chunk]]) >= -1e-5)
            for passage, first in zip(neighbours[chunk], ids[chunk][:2], strict=True):
                assert passage[:16] == chunks[first].tolist()
                assert passage[16:] in (chunks[(first + 1) % 200].tolist(), [256] * 16)
