"""A hub on loopback that answers as the real one does, and fails when told to."""

import hashlib
import json
import re
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def is_large(path):
    return path.endswith((".safetensors", ".bin", ".onnx"))


def git_hash(contents):
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def etag_of(path, contents):
    return hashlib.sha256(contents).hexdigest() if is_large(path) else git_hash(contents)


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_after: int | None = None


@dataclass
class Request:
    server: str
    method: str
    path: str
    headers: dict


class Hub:
    """The hub itself, and on another port the store to which it sends those who want weights."""

    def __init__(self):
        self.commits = {}
        self.revisions = {}
        self.requests = []
        self.faults = []
        self.servers = []
        self.url = self.listen("hub")
        self.store = self.listen("store")

    def listen(self, name, certificate=None):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                reply = hub.answer(Request(name, self.command, self.path, dict(self.headers)))
                self.send_response(reply.status)
                for header in {"Content-Length": len(reply.body), **reply.headers}.items():
                    self.send_header(*header)
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(reply.body[: reply.cut_after])
                self.close_connection = reply.cut_after is not None

            def do_HEAD(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None  # A client may hang up.
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.servers.append(server)
        return f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"

    def close(self):
        while self.servers:
            server = self.servers.pop()
            server.shutdown()
            server.server_close()

    def publish(self, name, files, revision="main"):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[name, commit] = dict(files)
        self.revisions[name, revision] = self.revisions[name, commit] = commit
        return commit

    def spoil(self, pattern, change, times=10**6):
        """Has `change(reply, request)` alter or replace the replies to "METHOD PATH" patterns."""
        self.faults.append([pattern, change, times])

    def downloads(self):
        """The paths of the files whose contents were asked for, with repeats."""
        return sorted(
            request.path.split("/", 5)[5]
            for request in self.requests
            if request.method == "GET" and request.path.startswith("/contents/")
        )

    def answer(self, request):
        self.requests.append(request)
        reply = self.usual_answer(request)
        for fault in self.faults:
            pattern, change, times = fault
            if times > 0 and re.search(pattern, f"{request.method} {request.path}"):
                fault[2] -= 1
                reply = change(reply, request) or reply
        return reply

    def usual_answer(self, request):
        match urlsplit(request.path).path.split("/")[1:]:
            case ["api", "models", owner, model, ("revision" | "tree") as kind, revision]:
                rest = []
            case ["api", "models", owner, model]:
                kind, revision, rest = "revision", "main", []
            case [owner, model, "resolve" as kind, revision, *rest]:
                pass
            case ["contents" as kind, owner, model, revision, *rest]:
                pass
            case _:
                return Reply(404)
        name, path = f"{owner}/{model}", "/".join(rest)
        if all(known != name for known, _ in self.commits):
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = self.revisions.get((name, unquote(revision)))
        if commit is None:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.commits[name, commit]
        if kind == "revision":
            siblings = [{"rfilename": path} for path in files]
            return Reply(body=json.dumps(dict(id=name, sha=commit, siblings=siblings)).encode())
        if kind == "tree":
            return Reply(body=json.dumps([tree_entry(*file) for file in files.items()]).encode())
        if path not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        contents = files[path]
        etag = f'"{etag_of(path, contents)}"'
        if kind == "contents":
            headers = {"ETag": '"other"' if is_large(path) else etag, "X-Repo-Commit": commit}
            return ranged(contents, headers, request)
        place = f"/contents/{name}/{commit}/{path}"
        headers = {"X-Linked-Etag": etag, "X-Repo-Commit": commit, "Location": place}
        if not is_large(path):
            return Reply(307, headers, b"Temporary Redirect")
        linked = {"X-Linked-Size": len(contents), "Location": self.store + place}
        return Reply(302, headers | linked, b"Found")


def tree_entry(path, contents):
    entry = dict(type="file", path=path, size=len(contents), oid=git_hash(contents))
    large = dict(oid=etag_of(path, contents), size=len(contents), pointerSize=130)
    return entry | {"lfs": large} if is_large(path) else entry


def ranged(contents, headers, request):
    if "Range" not in request.headers:
        return Reply(200, headers, contents)
    start, size = int(re.fullmatch(r"bytes=(\d+)-", request.headers["Range"])[1]), len(contents)
    headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
    return Reply(206, headers, contents[start:])
