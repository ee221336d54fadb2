"""Many clients at one `bevatron serve` on loopback, of which some leave or send bad bodies.

It fails unless every valid request gets the answer that it gets alone, or a 429, and the server's
memory stays flat. Without --load it trains a tiny model. Other flags go to the server.
"""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from runs import BEVATRON

Request = tuple[str, dict[str, Any]]
WORDS = "the a ship sails north and tide turns at noon où 北".split()
JSON = {"Content-Type": "application/json"}
BODY_MIB = 1
TINY = (
    "--mock-data --tokenizer-type ByteTokenizer --num-layers 2 --hidden-size 64 --swiglu "
    "--num-attention-heads 4 --position-embedding-type rope --seq-length 512 --micro-batch-size 1 "
    "--train-iters 1 --lr 1e-3 --init-method-std 0.2 --eval-iters 0 --save-interval 1"
)


def some_text(draw: random.Random) -> str:
    opening = "The log of the voyage says, on each of its pages: " * draw.randrange(3)
    return opening + " ".join(draw.choices(WORDS, k=draw.randrange(1, 40)))


def some_request(draw: random.Random) -> Request:
    body: dict[str, Any] = {
        "seed": draw.randrange(1000),
        "temperature": draw.choice([0, 1]),
        "max_tokens": draw.randrange(1, 32),
        "n": draw.choice([1, 1, 2]),
        "stop": draw.choice([None, ["e", "th"]]),
    }
    if draw.random() < 0.5:
        messages = [{"role": "user", "content": some_text(draw)}]
        return "/v1/chat/completions", body | {"messages": messages, "logprobs": True}
    echo = draw.random() < 0.3
    return "/v1/completions", body | {"prompt": some_text(draw), "logprobs": 1, "echo": echo}


def summary(chunks: list[Any]) -> Any:
    """What must not depend on the neighbours, or on streaming."""
    choices: dict[int, list[Any]] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(choice["index"], ["", [], None])
        message = choice.get("message") or choice.get("delta") or {}
        scores = choice["logprobs"]
        whole[0] += choice.get("text") or message.get("content") or ""
        whole[1] += scores.get("token_logprobs") or [
            t["logprob"] for t in scores.get("content", [])
        ]
        whole[2] = choice["finish_reason"]
    return choices, chunks[-1]["usage"]


class Server:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout is not None
        self.pid = process.pid
        self.port = int(re.findall(r":(\d+)/v1$", process.stdout.readline())[0])

    def connect(self) -> "closing[http.client.HTTPConnection]":
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600))

    def post(self, path: str, body: Any) -> tuple[int, bytes]:
        with self.connect() as connection:
            connection.request("POST", path, body, JSON)
            response = connection.getresponse()
            return response.status, response.read()

    def ask(self, request: Request, streams: bool) -> Any:
        """The answer's summary, or None for a 429."""
        path, body = request
        more = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
        status, text = self.post(path, json.dumps(body | more))
        if status == 429:
            return None
        assert status == 200, text
        if not streams:
            return summary([json.loads(text)])
        *events, last = (event.removeprefix(b"data: ") for event in text.split(b"\n\n")[:-1])
        assert last == b"[DONE]", last
        return summary([json.loads(event) for event in events])

    def leave(self, draw: random.Random) -> str:
        """With a prompt of its own, so that the caches meet new text all the time."""
        streams = draw.random() < 0.7
        body = {"prompt": some_text(draw), "max_tokens": 400, "ignore_eos": True, "stream": streams}
        with self.connect() as connection:
            connection.request("POST", "/v1/completions", json.dumps(body), JSON)
            if streams:
                with connection.getresponse() as response:
                    response.readline()
            else:
                time.sleep(draw.random() / 20)
        return "left"

    def misbehave(self, draw: random.Random) -> str:
        large = b" " * (BODY_MIB << 20)
        body, expected = draw.choice(
            [
                (b'{"prompt": "cut sh', 400),
                (b'{"prompt": "\xff"}', 400),
                (b'{"prompt": [99999999]}', 400),
                (b'{"prompt": "a", "max_tokens": -1}', 400),
                (b"[" * 100_000, 400),
                (large + b"{}", 413),
                (iter([large, b"{}"]), 413),  # In chunks.
            ]
        )
        status, text = self.post("/v1/completions", body)
        assert status in (expected, 429) and json.loads(text)["error"]["message"], (status, text)
        return f"bad, and got {status}"

    def load(self) -> Any:
        with self.connect() as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGESIZE") / 2**20


def soak(server: Server, clients: int, seconds: float) -> None:
    requests = [some_request(random.Random(number)) for number in range(48)]
    alone = [server.ask(request, False) for request in requests]
    end = time.monotonic() + seconds

    def client(number: int) -> Counter[str]:
        draw, outcomes = random.Random(1000 + number), Counter[str]()
        while time.monotonic() < end:
            if (kind := draw.random()) < 0.3:
                outcomes[server.leave(draw) if kind < 0.15 else server.misbehave(draw)] += 1
                continue
            which = draw.randrange(len(requests))
            answer = server.ask(requests[which], draw.random() < 0.5)
            assert answer in (None, alone[which]), (requests[which], answer, alone[which])
            outcomes["valid, and got 429" if answer is None else "answered as alone"] += 1
            if answer is None:
                time.sleep(0.05)
        return outcomes

    memory = []
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(client, range(clients))
        while time.monotonic() < end:
            memory.append(server.resident_mib())
            time.sleep(seconds / 300)
        outcomes = sum(results, Counter[str]())
    print(", ".join(f"{count} {what}" for what, count in sorted(outcomes.items())))
    assert outcomes["answered as alone"] > 0

    patience = time.monotonic() + 60
    while any((load := server.load())[key] for key in ("requests", "running", "waiting")):
        assert time.monotonic() < patience, f"work is left behind: {load}"
        time.sleep(0.05)
    size = len(memory) // 3
    thirds = [statistics.median(memory[part * size : (part + 1) * size]) for part in range(3)]
    print("resident MiB in each third of the time:", ", ".join(f"{mib:.1f}" for mib in thirds))
    # In a shorter run, the caches and the allocator are still filling.
    if seconds >= 60 and thirds[2] > 1.05 * thirds[1]:
        sys.exit("the memory has grown by more than 5%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--load")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.load is None:
            train = [BEVATRON, "train", *TINY.split(), "--save", folder]
            subprocess.run(train, check=True, stdout=subprocess.DEVNULL)
            flags = ["--sft-template", "instruction", *flags]
        command = [BEVATRON, "serve", "--load", arguments.load or folder, "--port", "0"]
        command += ["--max-requests", "48", "--max-body-mb", str(BODY_MIB), *flags]
        environment = os.environ | {"BEVATRON_API_KEY": ""}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            try:
                soak(Server(process), arguments.clients, arguments.seconds)
            finally:
                process.terminate()
        if process.returncode != 0:
            sys.exit(f"the server ended with status {process.returncode}")


if __name__ == "__main__":
    main()
