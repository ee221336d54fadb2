"""Names on the hub: against a mock on loopback, beside huggingface_hub, and once for real."""

import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from uuid import uuid4

import huggingface_hub
import pytest
from downloads import download
from hub_mock import Hub, Reply, etag_of
from safetensors.numpy import load, save

FOLDERS = Path(__file__).resolve().parents[1] / "fixtures" / "folders"
NAME = "acme/tiny"
TOKEN = "hf_made_up_for_this_test"
WEIGHTS = "GET /contents/.*safetensors"
GENERATE = "generate --threads 1 --prompt hello --tokens 6 --temperature 0 --json --load"
TRAIN = (
    "train --threads 1 --mock-data --seq-length 8 --micro-batch-size 1 --global-batch-size 2 "
    "--lr 1e-3 --train-iters 4 --eval-iters 0 --log-interval 1"
)


def files_of(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


MODEL = files_of(FOLDERS / "model")
OTHER_MODEL = files_of(FOLDERS / "pieces")


@pytest.fixture
def hub():
    hub = Hub()
    hub.commit = hub.publish(NAME, MODEL)
    yield hub
    hub.close()


@pytest.fixture(autouse=True)
def variables(hub, tmp_path, monkeypatch):
    """An empty cache, and no way to any server but the mock."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}


@pytest.fixture
def run(bevatron, variables):
    return lambda *words, status=0, **more: bevatron(
        *words, status=status, variables=variables | more
    )


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home" / "hub"


@pytest.fixture(scope="module")
def expected(bevatron):
    return bevatron(GENERATE, FOLDERS / "model").stdout


def blobs(cache):
    return sorted(path.name for path in cache.glob("*/blobs/*"))


def cut_after(size):
    return lambda reply, _: setattr(reply, "cut_after", size)


def ranges(hub):
    return [r.headers.get("Range") for r in hub.requests if r.server == "store"]


def test_only_what_is_needed_is_fetched_and_only_once(run, hub, expected):
    needed = {"generation_config.json": b"{}", "chat_template.json": b'{"chat_template": "a"}'}
    needed |= {"additional_chat_templates/tool_use.jinja": b"tools"}
    spare = ["README.md", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json"]
    spare += ["consolidated.safetensors", "original/tokenizer.model", "modeling.py"]
    hub.publish(NAME, MODEL | needed | {path: path.encode() for path in spare})
    Path("text.jsonl").write_text('{"text": "hello"}')
    run("preprocess --input text.jsonl --output-prefix a --tokenizer-model", NAME)
    run("preprocess --input text.jsonl --output-prefix b --load", NAME)
    run("plan --device h100 --micro-batch-size 1 --seq-length 8 --load", NAME)
    assert hub.downloads() == sorted((MODEL | needed).keys() - {"model.safetensors"})
    for _ in range(2):
        run("inspect", NAME)
        assert hub.downloads() == sorted(MODEL | needed)
    run("convert --to native --save native --load", NAME)
    run("inspect native")


def test_shards_are_those_that_the_index_names(run, hub, expected):
    tensors = load(MODEL["model.safetensors"])
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(sorted(tensors))}
    files = {p: save({n: t for n, t in tensors.items() if places[n] == p}) for p in places.values()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    files |= {path: data for path, data in MODEL.items() if path != "model.safetensors"}
    hub.publish(NAME, files | {"part-2.safetensors": b"stale"})
    assert run(GENERATE, NAME).stdout == expected
    assert hub.downloads() == sorted(files)


def test_no_weights_are_fetched_for_a_command_that_cannot_work(run, hub):
    assert "did you mean --tokens" in run(GENERATE, NAME, "--tokns 3", status=2).stderr
    assert not hub.requests
    hub.publish(NAME, MODEL | {"config.json": b'{"model_type": "rwkv"}'})
    assert "rwkv" in run(GENERATE, NAME, status=1).stderr
    assert "model.safetensors" not in hub.downloads()


def test_revisions(run, hub, expected):
    hub.publish(NAME, MODEL, "refs/pr/1")
    hub.publish(NAME, OTHER_MODEL)
    for offline in "01":
        for revision in ["refs/pr/1", hub.commit]:
            assert run(GENERATE, f"{NAME}@{revision}", HF_HUB_OFFLINE=offline).stdout == expected
        assert run(GENERATE, NAME, HF_HUB_OFFLINE=offline).stdout != expected
    assert "has no branch, tag or commit v9" in run(GENERATE, NAME + "@v9", status=1).stderr


def test_huggingface_hub_uses_our_download(run, hub, cache):
    run(GENERATE, NAME)
    ours = hub.downloads()
    folder = huggingface_hub.snapshot_download(NAME, cache_dir=cache, local_files_only=True)
    assert files_of(Path(folder)) == MODEL
    absent = huggingface_hub.try_to_load_from_cache(NAME, "vocab.json", cache_dir=cache)
    assert absent is huggingface_hub._CACHED_NO_EXIST
    assert not huggingface_hub.scan_cache_dir(cache).warnings
    hub.publish(NAME, MODEL | {"README.md": b"news"})
    huggingface_hub.snapshot_download(NAME, cache_dir=cache, endpoint=hub.url, token=False)
    assert hub.downloads() == sorted([*ours, "README.md"])


def test_we_use_the_download_of_huggingface_hub(run, hub, cache, expected):
    huggingface_hub.snapshot_download(NAME, cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    assert run(GENERATE, NAME, HF_HUB_OFFLINE="1").stdout == expected
    assert run(GENERATE, NAME, HF_HUB_OFFLINE="", TRANSFORMERS_OFFLINE="yes").stdout == expected
    assert not hub.requests
    hub.publish(NAME, MODEL | {"README.md": b"news"})
    assert run(GENERATE, NAME).stdout == expected
    assert not hub.downloads()


def test_a_download_of_huggingface_hub_is_waited_for(run, hub, cache, executable, variables):
    etag = etag_of("model.safetensors", MODEL["model.safetensors"])
    lock = cache / ".locks" / "models--acme--tiny" / f"{etag}.lock"
    lock.parent.mkdir(parents=True)
    with huggingface_hub.utils.WeakFileLock(lock):
        process = subprocess.Popen(
            [executable, "inspect", NAME], env=variables, stderr=subprocess.PIPE, text=True
        )
        assert any("waiting for another process" in line for line in process.stderr)
        (cache / "models--acme--tiny" / "blobs" / etag).write_bytes(MODEL["model.safetensors"])
    assert process.wait() == 0
    assert "model.safetensors" not in hub.downloads()


def test_without_the_hub_the_cache_serves(run, hub, expected):
    run("plan --device h100 --micro-batch-size 1 --seq-length 8 --load", NAME)
    error = run(GENERATE, NAME, status=1, HF_HUB_OFFLINE="1").stderr
    assert "HF_HUB_OFFLINE forbids a download" in error and "not all of its weights" in error
    run(GENERATE, NAME)
    # A newer commit that does not arrive must not hide the older one.
    hub.publish(NAME, OTHER_MODEL)
    hub.spoil(WEIGHTS, lambda *_: Reply(403))
    run(GENERATE, NAME, status=1)
    hub.spoil("", lambda *_: Reply(503))
    result = run(GENERATE, NAME)
    assert result.stdout == expected and "is taken from the cache" in result.stderr
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        down = {"HF_ENDPOINT": "http://{}:{}".format(*silent.getsockname())}
        assert run(GENERATE, NAME, **down).stdout == expected
        assert "cannot be reached" in run(GENERATE, "acme/other", status=1, **down).stderr
        silent.listen()
        assert run(GENERATE, NAME, HF_HUB_ETAG_TIMEOUT="1", **down).stdout == expected


def test_cut_downloads_go_on(run, hub, expected):
    hub.spoil(WEIGHTS, cut_after(3000))
    assert run(GENERATE, NAME).stdout == expected
    assert ranges(hub) == [None, *(f"bytes={start}-" for start in range(3000, 20472, 3000))]


def test_a_later_run_goes_on(run, hub, cache, expected):
    hub.spoil(WEIGHTS, cut_after(5000), times=1)
    hub.spoil(WEIGHTS, lambda _, request: Reply(403) if "Range" in request.headers else None, 2)
    run(GENERATE, NAME, status=1)
    assert not list(cache.glob("*/snapshots/*/model.safetensors"))
    assert run(GENERATE, NAME).stdout == expected
    assert ranges(hub) == [None, "bytes=5000-", "bytes=5000-"]
    assert blobs(cache) == sorted(etag_of(*file) for file in MODEL.items())


@pytest.mark.parametrize("left", [b"wrong", bytes(30000)], ids=["wrong", "long"])
@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_bad_partial_file_is_replaced(run, hub, cache, expected, left, ignores_ranges):
    weights = MODEL["model.safetensors"]
    folder = cache / "models--acme--tiny" / "blobs"
    folder.mkdir(parents=True)
    (folder / (etag_of("model.safetensors", weights) + ".incomplete")).write_bytes(left)
    if ignores_ranges:
        hub.spoil(WEIGHTS, lambda *_: Reply(body=weights))
    assert run(GENERATE, NAME).stdout == expected


@pytest.mark.parametrize("path", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize(("ending", "message"), [(b"!", "size or hash"), (b"!!", "is longer")])
def test_wrong_contents_are_not_kept(run, hub, cache, path, ending, message):
    hub.spoil(f"GET /contents/.*{path}", lambda *_: Reply(body=MODEL[path][:-1] + ending))
    error = run(GENERATE, NAME, status=1).stderr
    assert message in error and path in error
    assert etag_of(path, MODEL[path]) not in blobs(cache)


@pytest.mark.parametrize("pattern", ["GET /api", "HEAD .*/config.json", WEIGHTS])
def test_passing_faults_are_outlasted(run, hub, expected, pattern):
    hub.spoil(pattern, lambda *_: Reply(502, body=b"<html>"), times=2)
    hub.spoil(pattern, lambda *_: Reply(429, {"Retry-After": 1}), times=1)
    result = run(GENERATE, NAME)
    assert result.stdout == expected
    assert "429; trying again in 1 s" in result.stderr and "502; trying" in result.stderr


@pytest.mark.parametrize(
    ("reply", "message", "tries"),
    [
        (Reply(401), "set HF_TOKEN", 1),
        (Reply(403, {"X-Error-Code": "GatedRepo"}), "gated (HTTP status 403); accept its terms", 1),
        (Reply(404), "does not have acme/tiny", 1),
        (Reply(429, {"Retry-After": 7200}), "try again in 2h00m", 1),
        (Reply(429, {"RateLimit": '"api";r=0;t=3600'}), "try again in 1h00m", 1),
        (Reply(500), "HTTP status 500", 5),
        (Reply(302, {"Location": "/api/again"}), "redirects without end", 11),
        (Reply(302, {"Location": "file:///nonexistent"}), "unsafe kind of URL", 1),
        (Reply(body=b"<html>Sign in</html>"), "the answer of http://127.0.0.1", 1),
    ],
)
def test_refusals_are_explained(run, hub, cache, reply, message, tries):
    hub.spoil("/api", lambda *_: reply)
    error = run(GENERATE, NAME, status=1).stderr
    assert "--load acme/tiny does not exist as a path" in error and message in error
    assert len(hub.requests) == tries and not cache.exists()


def test_what_the_server_says_stays_in_the_cache(run, hub, tmp_path):
    strays = ["../../../../x_Pooling/config.json", "additional_chat_templates/../../../../x.jinja"]
    hub.publish(
        NAME, MODEL | {path: b"{}" for path in [*strays, f"{tmp_path}/y_Pooling/config.json"]}
    )
    run(GENERATE, NAME)
    assert hub.downloads() == sorted(MODEL)
    shutil.rmtree(tmp_path / "home")
    hub.spoil("HEAD", lambda reply, _: reply.headers.update({"X-Linked-Etag": "../../../x"}), 2)
    assert "no usable etag" in run(GENERATE, NAME, status=1).stderr
    hub.spoil("/api", lambda *_: Reply(body=b'{"sha": "../../../x", "siblings": []}'))
    assert "hash of a commit" in run(GENERATE, NAME, status=1).stderr
    assert not files_of(tmp_path)


@pytest.mark.parametrize("place", ["HF_TOKEN", "HF_TOKEN_PATH", "HF_HOME"])
def test_the_token_goes_to_the_endpoint_only(run, hub, tmp_path, place):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "token").write_text(TOKEN + "\n")
    value = {
        "HF_TOKEN": TOKEN,
        "HF_TOKEN_PATH": tmp_path / "own/token",
        "HF_HOME": tmp_path / "own",
    }
    given = {place: str(value[place])}
    result = run(TRAIN, "--save out --save-interval 4 --finetune --load", NAME, **given)
    assert {(r.server, r.headers.get("Authorization")) for r in hub.requests} == {
        ("hub", f"Bearer {TOKEN}"),
        ("store", None),
    }
    hub.spoil("", lambda *_: Reply(401, {"X-Error-Message": TOKEN}, TOKEN.encode()))
    error = run(GENERATE, "acme/other", status=1, **given).stderr
    assert "see that the token in" in error
    assert TOKEN not in result.stdout + result.stderr + error
    assert [p for p, data in files_of(tmp_path).items() if TOKEN.encode() in data] == ["own/token"]
    run(GENERATE, NAME, HF_HUB_DISABLE_IMPLICIT_TOKEN="1", **given)
    assert "Authorization" not in hub.requests[-1].headers


def test_another_name_of_the_host_gets_no_token(run, hub, expected):
    elsewhere = hub.url.replace("127.0.0.1", "localhost")
    hub.spoil("/api", lambda _, request: Reply(307, {"Location": elsewhere + request.path}), 1)
    assert run(GENERATE, NAME, HF_TOKEN=TOKEN).stdout == expected
    assert ["Authorization" in r.headers for r in hub.requests[:3]] == [True, False, True]


def test_certificates_are_checked(run, hub, tmp_path, expected):
    pem = str(tmp_path / "own.pem")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=mock -addext"
    command += f" subjectAltName=IP:127.0.0.1 -keyout {pem} -out {pem}"
    subprocess.run(command.split(), check=True, capture_output=True)
    secure = {"HF_ENDPOINT": hub.listen("hub", pem), "SSL_CERT_FILE": "", "REQUESTS_CA_BUNDLE": ""}
    assert "certificate" in run(GENERATE, NAME, status=1, **secure).stderr
    assert not hub.requests
    assert "unsafe" in run(GENERATE, NAME, status=1, **secure | {"SSL_CERT_FILE": pem}).stderr
    hub.store = hub.listen("store", pem)
    assert run(GENERATE, NAME, **secure | {"REQUESTS_CA_BUNDLE": pem}).stdout == expected


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_proxies(run, hub, variable):
    proxy = {variable: hub.listen("proxy")}
    run("inspect", NAME, **proxy)
    assert {r.server for r in hub.requests} == {"proxy"}
    run("inspect", NAME, NO_PROXY="127.0.0.1", **proxy)
    assert hub.requests[-1].server == "hub"


def test_paths_are_not_sent(run, hub):
    Path("mine").mkdir()
    for path in ["mine/run1", "checkpoints/run1", "run1", "./a/b", "a/b/", "a/b/c", "a/b.pt"]:
        assert f"--load {path} does not exist;" in run(GENERATE, path, status=1).stderr
    model = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --vocab-size 64"
    fresh = run(TRAIN, model, "--save-interval 4 --save new/run --load new/run")
    assert "starts from random weights" in fresh.stdout
    run(TRAIN, model, "--save-interval 4 --save team/second --load team/first", status=1)
    shutil.copytree(FOLDERS / "pieces", NAME)
    local = run(GENERATE, NAME).stdout
    assert not hub.requests
    assert run(GENERATE, NAME + "@main").stdout != local


def test_a_tokenizer_by_name_is_the_one_in_its_folder(run, hub):
    hub.publish(NAME, OTHER_MODEL)
    Path("text.jsonl").write_text('{"text": "hello <s> there"}')
    for kind, file in [("HuggingFaceTokenizer", ""), ("Llama2Tokenizer", "tokenizer.model")]:
        command = f"preprocess --overwrite --input text.jsonl --tokenizer-type {kind}"
        run(command, "--output-prefix a --tokenizer-model", NAME)
        run(command, "--output-prefix b --tokenizer-model", FOLDERS / "pieces" / file)
        assert Path("a_text_document.bin").read_bytes() == Path("b_text_document.bin").read_bytes()


def losses(file):
    return [json.loads(line)["loss"] for line in Path(file).read_text().splitlines()]


@pytest.mark.parametrize(
    "start", ["--finetune --load", "--load out --pretrained-checkpoint"], ids=["load", "pretrained"]
)
def test_a_run_goes_on_whatever_becomes_of_the_name(run, hub, cache, start):
    run(TRAIN, "--metrics-file whole --finetune --load", FOLDERS / "model")
    command = f"{TRAIN} --metrics-file cut --save out --save-interval 2 --exit-interval 2"
    command += f" --tokenizer-model {NAME} {start} {NAME}"
    assert f"{NAME} is at commit {hub.commit}" in run(command).stdout
    hub.publish(NAME, OTHER_MODEL)
    shutil.rmtree(cache)
    hub.requests.clear()
    run(command)
    run(GENERATE, "out")
    assert len(losses("cut")) == 4 and losses("cut") == losses("whole")
    assert not hub.requests


def test_ranks_download_once(run, hub):
    run(TRAIN, "--nproc 2 --finetune --load", NAME)
    assert hub.downloads() == sorted(MODEL)
    assert sum(request.path.startswith("/api") for request in hub.requests) == 1


def start_two_ranks(executable, variables):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": str(uuid4())}
        job["MASTER_PORT"] = str(free.getsockname()[1])
    ranks = [
        subprocess.Popen(
            [
                executable,
                *TRAIN.split(),
                "--distributed-timeout-minutes=1",
                "--finetune",
                "--load",
                NAME,
            ],
            env=os.environ | variables | job | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    errors = "".join(rank.communicate(timeout=120)[1] for rank in ranks)
    return [rank.returncode for rank in ranks], errors


def test_ranks_of_a_launcher_download_once_and_share_a_commit(hub, executable, variables):
    together = threading.Barrier(2)
    hub.spoil("HEAD .*safetensors", lambda *_: together.wait(60) and None, times=2)
    statuses, errors = start_two_ranks(executable, variables)
    assert statuses == [0, 0], errors
    assert hub.downloads() == sorted(MODEL)
    moved = json.dumps({"sha": "1" * 40, "siblings": [{"rfilename": path} for path in MODEL]})
    hub.commits[NAME, "1" * 40], hub.revisions[NAME, "1" * 40] = MODEL, "1" * 40
    hub.spoil("/api", lambda *_: Reply(body=moved.encode()), times=1)
    statuses, errors = start_two_ranks(executable, variables)
    assert 0 not in statuses and "the ranks disagree on --load" in errors


def test_a_retro_project_remembers_commits(run, hub):
    patterns = ["*.json", "vocab.txt", "model.safetensors"]
    embedder = files_of(download("sentence-transformers/all-MiniLM-L6-v2", *patterns))
    commit = hub.publish("acme/embedder", embedder)
    Path("text.jsonl").write_text('{"text": "hello there, and good day to you"}\n' * 4)
    run("preprocess --append-eod --input text.jsonl --output-prefix a --tokenizer-model", NAME)
    project = "--threads 1 --retro-project-dir project"
    data = "--data-path a_text_document --split 1,0,0 --retro-chunk-length 8 --tokenizer-model"
    run("retro build", project, data, NAME, "--retro-embedder acme/embedder")
    hub.publish(NAME, OTHER_MODEL)
    hub.publish("acme/embedder", OTHER_MODEL)
    query = "--seq-length 16 --global-batch-size 1 --train-iters 2 --eval-iters 0"
    result = run("retro query", project, query, "--retro-query-num-neighbors-save 2")
    assert f"acme/embedder@{commit}" in result.stderr and f"{NAME}@{hub.commit}" in result.stderr


def test_an_adapter_finds_its_base_on_the_hub(run, hub, tmp_path, cache):
    run(TRAIN, "--lora-rank 2 --save-interval 4 --save run --load", NAME)
    expected = run(GENERATE, "run").stdout
    run("convert --to peft --load run --save adapter")
    files = files_of(Path("adapter"))
    assert hub.commit.encode() in files["adapter_config.json"]
    assert not any(str(tmp_path).encode() in contents for contents in files.values())
    hub.publish("acme/adapter", files)
    hub.publish(NAME, OTHER_MODEL)
    for source in ("run", "acme/adapter"):
        shutil.rmtree(cache)
        assert run(GENERATE, source).stdout == expected
    shutil.rmtree(cache)
    assert run(GENERATE, "run --tokns 3", status=2).stderr.count("--tokns") == 1
