"""`serve` under OpenAI's own client, with transformers for the answers."""

import base64
import gzip
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
import torch
import vision_models
from safetensors.torch import load_file
from serve_support import save_model, serving

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "open-sesame"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
ASKED = [{"role": "system", "content": "Guide."}, {"role": "user", "content": "Où <|im_end|>?"}]
WAY = {"type": "object", "properties": {"way": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": WAY}}]


def client_of(url, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def site(executable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve") / "tiny"
    model, tokenizer = save_model(folder, 1 << 16)
    flags = "--served-model-name m --max-requests 2 --max-body-mb 0.25"
    with serving(executable, folder, flags, KEY) as url:
        yield SimpleNamespace(
            folder=folder,
            model=model,
            tokenizer=tokenizer,
            url=url,
            port=urlsplit(url).port,
            client=client_of(url),
        )


def greedy(site, ids, count):
    """The next ids, and the log-probabilities after each token."""
    ids = list(ids)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(site.model(torch.tensor([ids])).logits[0, -1].argmax()))
        return ids[-count:], site.model(torch.tensor([ids])).logits[0].log_softmax(-1)


def connect(site):
    return closing(http.client.HTTPConnection("127.0.0.1", site.port, timeout=60))


def exchange(site, method, path, body=None, **headers):
    with connect(site) as connection:
        connection.request(method, path, body, HEADERS | headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def wait_until(site, **wanted):
    deadline = time.monotonic() + 600
    while (load := exchange(site, "GET", "/health")[1]) | wanted != load:
        assert time.monotonic() < deadline, load
        time.sleep(0.01)
    return load


def test_chat_answers_as_transformers_does(site):
    assert [model.id for model in site.client.models.list()] == ["m"]
    assert site.client.models.retrieve("m").id == "m"
    settings = {"enable_thinking": False}
    prompt = site.tokenizer.apply_chat_template(
        ASKED, TOOLS, add_generation_prompt=True, return_dict=False, **settings
    )
    ids, scores = greedy(site, prompt, 24)
    asking = dict(model="m", messages=ASKED, tools=TOOLS, temperature=0, max_completion_tokens=24)
    asking |= dict(logprobs=True, top_logprobs=3, extra_body={"chat_template_kwargs": settings})
    answer = site.client.chat.completions.create(**asking)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (site.tokenizer.decode(ids), "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (
        len(prompt),
        len(prompt) + 24,
    )
    for token, row in zip(choice.logprobs.content, scores[len(prompt) - 1 : -1], strict=True):
        best = [alternative.logprob for alternative in token.top_logprobs]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)

    *chunks, last = site.client.chat.completions.create(
        **asking, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.delta.content or "" for part in parts) == choice.message.content
    assert [token for part in parts for token in part.logprobs.content] == choice.logprobs.content
    assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
    assert last.usage == answer.usage


def test_echo_scores_the_prompt(site):
    text = "The ship sails 北 at noon"
    ids = site.tokenizer.encode(text)
    rows = greedy(site, ids, 1)[1]
    expected = [float(rows[at, token]) for at, token in enumerate(ids[1:])]
    answer = site.client.completions.create(
        model="m", prompt=[ids, ids[:1]], echo=True, logprobs=2, max_tokens=0
    )
    whole, single = answer.choices
    assert (whole.text, answer.usage.completion_tokens) == (text, 0)
    assert whole.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-4)
    assert single.logprobs.token_logprobs == [None]
    for token, offset in zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True):
        assert text[offset:].startswith("北" if token.startswith("bytes:") else token)


def test_seeds_stops_and_biases(site, bevatron):
    def complete(**keys):
        keys = dict(model="m", prompt="The tide", max_tokens=40, seed=7) | keys
        return site.client.completions.create(**keys).choices

    texts = [choice.text for choice in complete(n=3)]
    assert len(set(texts)) == 3 and [choice.text for choice in complete(n=2)] == texts[:2]
    assert complete(seed=None)[0].text != complete(seed=None)[0].text
    flags = "generate --json --sft-template none --tokens 40 --seed 7 --load"
    assert (
        json.loads(bevatron(flags, site.folder, "--prompt", Path("The tide")).stdout)["text"]
        == texts[0]
    )

    stop = texts[0][20:25]
    (stopped,) = complete(stop=[stop, "never"])
    assert (stopped.text, stopped.finish_reason) == (texts[0].split(stop)[0], "stop")
    chunks = site.client.completions.create(
        model="m", prompt="The tide", max_tokens=40, seed=7, stop=stop, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == stopped.text

    end = {site.tokenizer.eos_token_id: 100}
    (ended,) = complete(logit_bias=end, logprobs=0)
    assert (ended.text, ended.finish_reason, ended.logprobs.tokens) == ("", "stop", ["<EOS>"])
    assert complete(logit_bias=end, extra_body={"ignore_eos": True})[0].text == "<EOS>" * 40


def test_a_taught_call_comes_back_as_one(site, bevatron, executable, tmp_path):
    function = {"name": "go", "arguments": '{"way": "north"}'}
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    result = {"role": "tool", "content": "ice"}
    taught = [ASKED[1], call, result, {"role": "assistant", "content": "Cold."}]
    (tmp_path / "call.jsonl").write_text(
        (json.dumps({"messages": taught, "tools": TOOLS}) + "\n") * 100
    )
    template = tmp_path / "short.jinja"
    template.write_text(
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}{% for c in m.tool_calls %}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    bevatron(
        "train --finetune --epochs 1 --lr 1e-2 --micro-batch-size 1 --seq-length 128 --threads 1",
        *("--load", site.folder, "--train-data", tmp_path / "call.jsonl", "--eval-iters 0"),
        *("--sft-template", template, "--save", tmp_path / "taught"),
    )
    with serving(executable, tmp_path / "taught") as url:
        chat = client_of(url).chat.completions
        asking = dict(model="any", tools=TOOLS, temperature=0, max_tokens=64)
        (choice,) = chat.create(messages=ASKED[1:], **asking).choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert [call.function.model_dump() for call in choice.message.tool_calls] == [function]

        chunks = list(chat.create(messages=ASKED[1:], stream=True, **asking))
        assert not any(chunk.choices[0].delta.content for chunk in chunks)
        assert chunks[-1].choices[0].delta.tool_calls[0].function.model_dump() == function

        result["tool_call_id"] = choice.message.tool_calls[0].id
        (reply,) = chat.create(messages=[ASKED[1], choice.message, result], **asking).choices
        assert (reply.finish_reason, reply.message.content) == ("stop", "Cold.")


def test_images_are_seen_as_generate_sees_them(bevatron, executable, tmp_path):
    vision_models.make_model("llava-clip").save_pretrained(tmp_path / "model")
    flags = "--tokenizer-type ByteTokenizer --sft-template plain"
    with serving(executable, tmp_path / "model", flags) as url:
        answers = set()
        for number in range(2):
            image = vision_models.write_image(tmp_path / f"{number}.png", number)
            data = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
            parts = [
                {"type": "image_url", "image_url": {"url": data}},
                {"type": "text", "text": "?"},
            ]
            answer = client_of(url).chat.completions.create(
                model="m",
                messages=[{"role": "user", "content": parts}],
                max_tokens=1,
                temperature=0,
                logprobs=True,
            )
            score, file = answer.choices[0].logprobs.content[0].logprob, tmp_path / f"{number}.out"
            asking = f"generate --tokens 1 --prompt ? {flags} --image"
            bevatron(asking, image, "--load", tmp_path / "model", "--logits-file", file)
            expected = load_file(file)["logits"].log_softmax(-1).max().item()
            assert score == pytest.approx(expected, abs=1e-5)
            answers.add(round(score, 4))
        assert len(answers) == 2
        with pytest.raises(openai.BadRequestError, match="maximum context length"):
            client_of(url).chat.completions.create(
                model="m", messages=[{"role": "user", "content": parts[:1] * 32}]
            )


def test_tensor_parallel_ranks_answer_alike(site, executable):
    with serving(executable, site.folder, "--nproc 2 --tensor-model-parallel-size 2") as url:
        answer = client_of(url).completions.create(model="m", prompt=[5, 6, 7], temperature=0)
    assert answer.choices[0].text == site.tokenizer.decode(greedy(site, [5, 6, 7], 16)[0])


def test_errors_are_openais(site, bevatron):
    complete = site.client.completions.create
    with pytest.raises(openai.AuthenticationError):
        client_of(site.url, KEY[:-1]).models.list()
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        complete(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as long:
        complete(model="m", prompt=[1] * 65537)
    assert (long.value.code, long.value.param) == ("context_length_exceeded", "prompt")
    for keys in dict(prompt=[9999]), dict(prompt="a", n=256, max_tokens=60000):
        with pytest.raises(openai.BadRequestError):
            complete(model="m", **keys)
    with pytest.raises(openai.BadRequestError, match="no place for 'reasoning_effort'"):
        site.client.chat.completions.create(model="m", messages=ASKED, reasoning_effort="low")
    call = {"id": "a", "type": "function", "function": {"name": "go", "arguments": "{}"}}
    with pytest.raises(openai.BadRequestError, match="no place for the messages' 'tool_calls'"):
        site.client.chat.completions.create(model="m", messages=[ASKED[1] | {"tool_calls": [call]}])
    called = [ASKED[1], {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert site.client.chat.completions.create(model="m", messages=called, max_tokens=1).choices
    taken = bevatron("serve --load", site.folder, "--port", site.port, status=1)
    assert "in use" in taken.stderr


def test_requests_are_bounded(site):
    body, path = b'{"prompt": "a", "max_tokens": 1}', "/v1/completions"
    padded = body + b" " * (1 << 18)
    for status, arguments, headers in [
        (413, (path, padded), {}),
        (413, (path, iter([padded])), {}),
        (415, (path, gzip.compress(padded)), {"Content-Encoding": "gzip"}),
        (415, (path, body), {"Content-Type": "multipart/form-data; boundary=a"}),
        (403, (path, body), {"Origin": "https://site.example"}),
        (431, (path, body), {f"X-{number}": "a" * 1000 for number in range(40)}),
        (416, (path, body), {"Range": "bytes=" + "0-1," * 2000}),
        (414, ("/" + "a" * 9000, body), {}),
        (404, ("/" + "a" * 8000, body), {}),
        (405, ("/v1/models", body), {}),
    ]:
        got, answer = exchange(site, "POST", *arguments, **headers)
        assert got == status and answer["error"]["message"]
    assert exchange(site, "POST", path, iter([body[:5], body[5:]]), Range="bytes=0-1,0-1")[0] == 200

    # The body of a refused request is never taken for the next request.
    inner = f"GET /health HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", site.port)) as raw:
        raw.sendall(f"POST {path} HTTP/1.1\r\nContent-Length: {len(inner)}\r\n\r\n{inner}".encode())
        assert raw.makefile("rb").read().count(b"HTTP/1.1 ") == 1


def test_slow_clients_hold_no_place_and_leaving_ones_free_theirs(site):
    before = wait_until(site, requests=0, running=0)["computed_tokens"]
    with ExitStack() as open_connections:
        for number in range(100):
            slow = open_connections.enter_context(connect(site))
            slow.request("POST", "/v1/completions", "{", HEADERS | {"Content-Length": 9 + number})
        for streams in False, True:
            endless = {"prompt": "a", "max_tokens": 60000, "ignore_eos": True, "stream": streams}
            connection = open_connections.enter_context(connect(site))
            connection.request("POST", "/v1/completions", json.dumps(endless), HEADERS)
        wait_until(site, running=2)
        with pytest.raises(openai.RateLimitError):
            site.client.completions.create(model="m", prompt="a")
    assert wait_until(site, requests=0, running=0)["computed_tokens"] - before < 60000


def test_a_large_request_leaves_room_for_others(site):
    wait_until(site, requests=0, running=0)
    path = "/v1/completions"
    large = json.dumps({"prompt": [5] * 4200, "n": 256, "max_tokens": 3900, "ignore_eos": True})
    with connect(site) as connection:
        connection.request("POST", path, large, HEADERS)
        wait_until(site, running=32, waiting=224)
        status, answer = exchange(site, "POST", path, large)
        assert status == 429 and "long prompts" in answer["error"]["message"]
        assert site.client.completions.create(model="m", prompt="a", max_tokens=1).choices
        wait_until(site, requests=1, running=32, waiting=224)
    wait_until(site, requests=0, running=0, waiting=0)

    # The choices that had to wait are the same, also where a stop string ends the earlier ones.
    asking = dict(model="m", prompt=[f"{number}" for number in range(40)], seed=1, stop="e")
    together = [choice.text for choice in site.client.completions.create(**asking, n=2).choices]
    alone = site.client.completions.create(**asking | {"prompt": "39"}, n=2).choices
    assert together[78:] == [choice.text for choice in alone]


def test_offsets_hold_where_the_tokenizer_normalises(site, executable, tmp_path):
    shutil.copytree(site.folder, tmp_path / "model")
    file = tmp_path / "model" / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "NFC"}}))
    text = "Cafe\u0301 by the sea"
    with serving(executable, tmp_path / "model") as url:
        asking = dict(model="m", prompt=text, echo=True, logprobs=0, max_tokens=0)
        scores = client_of(url).completions.create(**asking).choices[0].logprobs
    assert text[scores.text_offset[-1] :] == scores.tokens[-1]


def test_a_short_soak(executable):
    script = Path(__file__).parents[2] / "bench" / "serve_soak.py"
    environment = {**os.environ, "BEVATRON": str(executable)}
    subprocess.run([sys.executable, script, "--seconds", "2"], env=environment, check=True)
