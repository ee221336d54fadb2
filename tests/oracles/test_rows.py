"""The reader of data files, on what pyarrow, pandas and datasets write."""

import bz2
import csv
import datetime
import decimal
import gzip
import json
import lzma
import random
import subprocess

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

PIECES = ["the ", "é", "😀", '"', ",", ";", "\t", "\n", "\r\n", "\\", "\x01", "  ", "NaN", "{", "0"]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def some_text(rng, pieces=PIECES, most=200):
    return "".join(rng.choices(pieces, k=rng.randrange(1, most)))


def some_record(rng):
    def turn():
        message = {"role": rng.choice(["user", "assistant"]), "content": some_text(rng, most=40)}
        if rng.random() < 0.3:
            call = {"name": "f", "arguments": {"x": rng.uniform(-1, 1) * 10 ** rng.randint(-9, 30)}}
            message["tool_calls"] = [{"type": "function", "function": call}]
        return message

    optional = {
        "id": rng.getrandbits(63),
        "ok": rng.random() < 0.5,
        "score": 2.0,
        "tags": ["a", None],
    }
    record = {"messages": [turn() for _ in range(rng.randrange(4))], "source": rng.choice("abc")}
    return record | {key: value for key, value in optional.items() if rng.random() < 0.7}


@pytest.fixture(scope="module")
def rows_of(executable):
    def read(path):
        result = subprocess.run([executable.parent / "tests/print_rows", path], capture_output=True)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.split(b"\n")[:-1]]

    return read


def same(ours, theirs):
    """Unlike ==, this tells 2.0 from 2 and True from 1."""
    return json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)


def write_ipc(table, path, form=pa.ipc.new_stream, rows=700, **options):
    with form(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)


def retyped(kind, string, list_of=pa.list_):
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, retyped(field.type, string, list_of)) for field in kind])
    if pa.types.is_list(kind):
        return list_of(retyped(kind.value_type, string, list_of))
    return string if kind == pa.string() else kind


TABLE_WRITERS = {
    "groups.parquet": lambda t, p: pq.write_table(t, p, row_group_size=333, data_page_size=999),
    "plain.parquet": lambda t, p: pq.write_table(t, p, use_dictionary=False, compression="none"),
    "zstd.parquet": lambda t, p: pq.write_table(t, p, compression="zstd", data_page_version="2.0"),
    "old.parquet": lambda t, p: pq.write_table(t, p, version="1.0", store_schema=False),
    "stream.arrow": write_ipc,
    "file.arrow": lambda t, p: write_ipc(t, p, pa.ipc.new_file, None, compression="zstd"),
    "lz4.feather": lambda t, p: write_ipc(t, p, pa.ipc.new_file, compression="lz4"),
}


@pytest.mark.parametrize(
    "types",
    [
        (pa.string(),),
        (pa.large_string(), pa.large_list),
        (pa.string_view(),),
        (pa.dictionary(pa.int32(), pa.string()),),
    ],
    ids=lambda types: str(types[0])[:12],
)
def test_pyarrow_files_give_the_rows_of_their_json(rows_of, tmp_path, types):
    rng = random.Random(1)
    records = [some_record(rng) for _ in range(2000)]
    table = pa.Table.from_struct_array(pa.array(records, retyped(pa.array(records).type, *types)))
    # pyarrow cannot write a view within a struct to Parquet.
    simpler = table.drop_columns("messages").append_column(
        "messages", [pa.array(records).field("messages")]
    )
    for name, write in TABLE_WRITERS.items():
        is_limited = types[0] == pa.string_view() and name.endswith(".parquet")
        write(simpler if is_limited else table, tmp_path / name)
        assert same(rows_of(tmp_path / name), records), name


def test_pandas_files_give_the_rows_of_their_json(rows_of, tmp_path):
    rng = random.Random(2)
    records = [some_record(rng) | {"id": k} for k in range(500)]
    frame = pd.DataFrame(records).astype({"source": "category"})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=77)
    frame.to_feather(tmp_path / "a.feather")
    for name in ["a.parquet", "a.feather"]:
        assert same(rows_of(tmp_path / name), records), name


def test_datasets_folders_give_their_train_split(rows_of, tmp_path):
    rng = random.Random(3)
    parts = {
        name: [some_record(rng) for _ in range(300)] for name in ["test", "train", "validation"]
    }
    kind = pa.array(parts["train"]).type
    sets = datasets.DatasetDict(
        {
            name: datasets.Dataset(pa.Table.from_struct_array(pa.array(rows, kind)))
            for name, rows in parts.items()
        }
    )
    sets.save_to_disk(tmp_path / "saved", num_shards=dict.fromkeys(parts, 3))
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"source": "cached"})
    assert list((tmp_path / "saved/train").glob("cache-*.arrow"))
    assert same(rows_of(tmp_path / "saved"), parts["train"])
    assert same(rows_of(tmp_path / "saved/test"), parts["test"])

    hub = tmp_path / "hub"
    (hub / "data").mkdir(parents=True)
    (hub / "README.md").write_text("---\nlicense: mit\n---\n# A data set\n")
    for name, rows in sets.items():
        for k in range(2):
            rows.shard(2, k).to_parquet(hub / f"data/{name}-0000{k}-of-00002.parquet", 40)
    theirs = datasets.load_dataset(str(hub), split="train", cache_dir=str(tmp_path / "cache"))
    assert theirs.to_list() == sets["train"].to_list()
    assert same(rows_of(hub), parts["train"])


def test_the_json_feature_is_embedded(rows_of, tmp_path):
    records = [{"tools": [{"a": 1, "b": None}, {"c": ["x"]}], "any": {"k": "é"}}, {"tools": []}]
    features = datasets.Features({"tools": datasets.List(datasets.Json()), "any": datasets.Json()})
    rows = datasets.Dataset.from_list(records, features=features)
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "a.parquet")
    for name in ["saved", "a.parquet"]:
        assert same(rows_of(tmp_path / name), records), name


def test_values_that_json_lacks_have_their_stated_forms(rows_of, tmp_path):
    moment = datetime.datetime(2024, 2, 29, 13, 5, 9)
    forms = {
        "nan": (pa.array([float("nan")]), None),
        "single": (pa.array([0.1], pa.float32()), 0.1),
        "half": (pa.array([1.5], pa.float16()), 1.5),
        "largest": (pa.array([2**64 - 1], pa.uint64()), 2**64 - 1),
        "small": (pa.array([-5], pa.int8()), -5),
        "decimal": (pa.array([decimal.Decimal("-12.50")]), -12.5),
        "moment": (pa.array([moment], pa.timestamp("ms")), "2024-02-29 13:05:09.000"),
        "day": (pa.array([moment.date()]), "2024-02-29"),
        "text": (pa.array(["é".encode()]), "é"),
        "image": (pa.array([b"\x89PNG"]), {"binary_bytes": 4}),
        "map": (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int32())), {"k": 1}),
        "ids": (pa.array([[(7, "v")]], pa.map_(pa.int32(), pa.string())), {"7": "v"}),
        "pair": (pa.array([[1, 2]], pa.list_(pa.int16(), 2)), [1, 2]),
    }
    table = pa.table({name: array for name, (array, _) in forms.items()} | {"none": pa.nulls(1)})
    for name in ["plain.parquet", "stream.arrow"]:
        TABLE_WRITERS[name](table, tmp_path / name)
        assert same(rows_of(tmp_path / name), [{key: form for key, (_, form) in forms.items()}])


@pytest.fixture
def bin_of(executable, tmp_path):
    def preprocess(path, piped=False):
        command = [executable, "preprocess", "--input", "-" if piped else path, "--append-eod"]
        command += ["--output-prefix", tmp_path / "out", "--overwrite"]
        command += ["--tokenizer-type", "ByteTokenizer"]
        given = path.read_bytes() if piped else b""
        result = subprocess.run(command, input=given, capture_output=True)
        assert result.returncode == 0, result.stderr
        return [(tmp_path / f"out_text_document.{end}").read_bytes() for end in ["bin", "idx"]]

    return preprocess


def test_every_form_and_compression_gives_the_same_data_set(bin_of, tmp_path):
    rng = random.Random(4)
    texts = [some_text(rng) if k % 50 else [None, ""][k % 100 // 50] for k in range(2500)]
    frame = pd.DataFrame({"id": range(len(texts)), "text": texts})
    table = pa.Table.from_pandas(frame)
    rows = datasets.Dataset.from_dict({"id": range(len(texts)), "text": texts})

    def write_with_python(path):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["text", "id"], *([text, 1] for text in texts)])

    writers = {name: lambda p, w=write: w(table, p) for name, write in TABLE_WRITERS.items()} | {
        "pandas.jsonl": lambda p: frame.to_json(p, orient="records", lines=True),
        "pandas.json": lambda p: frame.to_json(p, orient="records", indent=2),
        "pandas.csv": frame.to_csv,
        "pandas.tsv": lambda p: frame.to_csv(p, sep="\t", index=False),
        "excel.csv": lambda p: frame.to_csv(p, sep=";", encoding="utf-16"),
        "pandas.parquet": frame.to_parquet,
        "python.csv": write_with_python,
        "pyarrow.csv": lambda p: pyarrow.csv.write_csv(table, p),
        "datasets.parquet": rows.to_parquet,
        "datasets.csv": rows.to_csv,
        "datasets.jsonl": rows.to_json,
        "saved": rows.save_to_disk,
    }
    expected = None
    for name, write in writers.items():
        write(tmp_path / name)
        made = bin_of(tmp_path / name)
        expected = expected or made
        assert made == expected, name
        if name != "saved":
            assert bin_of(tmp_path / name, piped=True) == expected, name
    ids = [token for text in texts if text for token in [*text.encode(), 256]]
    assert memoryview(expected[0]).cast("H").tolist() == ids

    for name in ["pandas.jsonl", "pandas.csv", "plain.parquet", "stream.arrow", "file.arrow"]:
        for suffix, compress in COMPRESSORS.items():
            path = tmp_path / f"packed-{name}{suffix}"
            path.write_bytes(compress((tmp_path / name).read_bytes()))
            assert bin_of(path) == expected, path.name


def test_plain_text_gives_the_data_set_of_its_table(bin_of, tmp_path):
    rng = random.Random(5)
    texts = ["A" + some_text(rng, ["é ", '"', ",", "\nb"]) for _ in range(2000)]
    (tmp_path / "a.txt").write_text("\n\n".join(texts), encoding="utf-8")
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    assert bin_of(tmp_path / "a.txt") == bin_of(tmp_path / "a.parquet")


def test_an_error_names_the_row(bevatron, tmp_path):
    broken = pa.array([b"good"] * 2999 + [b"caf\xe9"]).view(pa.string())
    lists = [["a"]] * 1234 + [["a", None]] * 1766
    pq.write_table(pa.table({"broken": broken, "lists": lists}), tmp_path / "a.parquet", 500)

    def error(key):
        words = f"preprocess --tokenizer-type ByteTokenizer --json-keys {key} --input"
        paths = [tmp_path / "a.parquet", "--output-prefix", tmp_path / "out"]
        return bevatron(words, *paths, status=1).stderr

    assert "a.parquet, from row 3000:" in error("broken") and "not UTF-8" in error("broken")
    assert "a.parquet, row 1235: the value of 'lists'" in error("lists")
    assert "a.parquet, row 1: the record has no key 'text' (it has 'broken', 'lists')" in error(
        "text"
    )
