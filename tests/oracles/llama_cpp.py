"""llama.cpp's server, on a socket of its own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from downloads import do_without

INSTALLED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "bevatron/llama.cpp/bin")
EXACTLY = "--cache-type-k f32 --cache-type-v f32 --flash-attn off"


def ask(address, path, body=None):
    connection = HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(300)
        connection.sock.connect(address)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


@contextmanager
def llama_cpp(model):
    """Gives a function that posts JSON to a path, and returns the answer."""
    program = shutil.which("llama-server", path=INSTALLED) or shutil.which("llama-server")
    if not program:
        do_without("needs llama.cpp, which scripts/test installs where there is micromamba")
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        address = f"{folder}/llama.sock"
        flags = f"--offline --no-warmup --threads 1 --parallel 1 --ctx-size 256 --fit off {EXACTLY}"
        command = [program, "--model", model, "--host", address, *flags.split()]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:

            def is_ready():
                assert server.poll() is None, Path(log.name).read_text()[-3000:]
                with suppress(OSError):
                    return ask(address, "/health")[0] == 200

            def post(path, **body):
                status, answer = ask(address, path, body)
                assert status == 200, answer
                return answer

            try:
                while not is_ready():
                    time.sleep(0.02)
                yield post
            finally:
                server.kill()
