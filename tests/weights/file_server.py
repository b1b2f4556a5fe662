"""A loopback server that answers as the Hugging Face hub does, or as a plain file server, with optional faults."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from huggingface_hub import constants

REPO = "org/model"
COMMIT = "a" * 40
SECRET = "0pen5esame"


class FileServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.folders = {}  # by commit. /files/<commit>/ serves the same without the hub's manners.
        self.refs = {"main": COMMIT}
        self.requests = []  # (method, path, Authorization)
        self.sent = []  # (file, bytes of body)
        self.store = None  # another server, to which weights are redirected
        self.token = None  # makes the model gated: anyone may list its files, but not read them
        self.ignore_range = False
        self.api = True  # without it, it is a mirror of the files alone
        self.cuts = iter(())  # for each coming download, the bytes after which the connection drops
        self.statuses = iter(())  # for each coming download, an error to give instead
        self.refusals = iter(())  # for each coming request of any kind, None, (status, headers[, body]) or raw bytes
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def bytes_sent(self, suffix=""):
        return sum(count for file, count in self.sent if file.endswith(suffix))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers["Authorization"]))
        if refusal := next(server.refusals, None):
            return self.wfile.write(refusal) if isinstance(refusal, bytes) else self.reply(*refusal)
        if match := re.fullmatch(r"/files/(\w+)/([^?]+)(\?.*)?", self.path):
            return self.send_file(match[1], unquote(match[2]), {})
        match = re.fullmatch(rf"/{REPO}/resolve/([^/]+)/(.+)|/api/models/{REPO}/revision/([^/]+)", self.path)
        if self.path.startswith("/api/") and not server.api:
            return self.reply(404, {})
        if not match:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if server.token and not match[3] and self.headers["Authorization"] != f"Bearer {server.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        revision = unquote(match[1] or match[3])
        commit = server.refs.get(revision, revision)
        if commit not in server.folders:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if match[3]:
            root = server.folders[commit]
            siblings = [{"rfilename": path.relative_to(root).as_posix()} for path in root.rglob("*") if path.is_file()]
            return self.reply(200, {}, json.dumps({"sha": commit, "siblings": siblings}).encode())
        file, headers = unquote(match[2]), {"X-Repo-Commit": commit}
        path = server.folders[commit] / file
        if server.store and file.endswith(".safetensors") and path.is_file():
            linked = {"X-Linked-Size": path.stat().st_size, "X-Linked-Etag": etag(path.read_bytes())}
            signed = f"{server.store.url}/files/{commit}/{match[2]}?signature={SECRET}"
            return self.reply(302, headers | linked | {"Location": signed})
        return self.send_file(commit, file, headers)

    do_HEAD = do_GET

    def send_file(self, commit, file, headers):
        server, path = self.server, self.server.folders[commit] / file
        if not path.is_file():
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        data, status = path.read_bytes(), 200
        headers["ETag"] = etag(data)
        if self.command == "HEAD":
            return self.reply(200, headers, data)
        if failure := next(server.statuses, None):
            return self.reply(failure, {})
        if self.headers["Range"] and not server.ignore_range:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            first, last = int(first), int(last or len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        body = data[: next(server.cuts, None)]
        server.sent.append((file, len(body)))
        return self.reply(status, headers | {"Content-Length": len(data)}, body)

    def reply(self, status, headers, body=b""):
        with suppress(ConnectionError):  # a client may leave once it has enough
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *args):
        pass


def etag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


def use_hub(monkeypatch, url):
    """What HF_ENDPOINT does, for a process that has already imported the library."""
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
