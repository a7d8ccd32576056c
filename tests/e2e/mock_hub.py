"""A Hugging Face hub on loopback with one repository, which can be told to misbehave.

As on the real hub, a file in LFS redirects to storage at another origin, and any other file to a path on the
hub. With `direct` set it answers like a mirror, without redirects.
"""

import functools
import hashlib
import json
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from harness import output

REPO = "org/repo"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
# Tests of the transfer use files that are not real models, so they skip the check.
PULL = ("pull", "--force")


def pull(name=REPO, **options):
    return Path(output(*PULL, name, **options).rstrip("\n"))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Request:
    method: str
    path: str
    on_storage: bool
    authorization: str | None
    range: str | None


def in_lfs(name):
    return name.endswith((".gguf", ".safetensors"))


@functools.lru_cache(maxsize=8)
def lfs_hash(content):
    return hashlib.sha256(content).hexdigest()


class MockHub:
    def __init__(self, certificate=None):
        self.repo = REPO
        self.files = {}
        self.direct = False
        self.token = None  # if set, the repository is gated
        self.headers = {}  # override the response headers that describe a file; None omits one
        self.listing = None  # replaces the body of the listing
        self.faults = []  # each takes over one GET of an LFS file's bytes: fault(handler, name)
        self.intrusions = {}  # like faults, but for any request; the key is its index in `requests`
        self.requests = []
        self.closing = threading.Event()
        self.hub, self.storage = self.serve(certificate), self.serve(None)
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.hub.server_port}"

    def serve(self, certificate):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.mock = self
        server.handle_error = lambda *_: None  # clients hang up on purpose
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    def close(self):
        self.closing.set()
        for server in self.hub, self.storage:
            server.shutdown()
            server.server_close()

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted((name, self.etag(name)) for name in self.files)).encode()).hexdigest()

    def etag(self, name, content=None):
        content = self.files[name] if content is None else content
        if in_lfs(name):
            return lfs_hash(content)
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

    def ranges(self):
        """The Range header of each request for bytes in storage."""
        return [r.range for r in self.requests if r.on_storage and r.method == "GET"]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers=None, body=b"", cut=None):
        """With `cut`, the connection closes after that many bytes of the body."""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])
        self.close_connection = cut is not None

    def send_content(self, name, content=None, start=None, cut=None):
        mock = self.server.mock
        content = mock.files[name] if content is None else content
        end = len(content)
        if start is None:
            first, last = self.headers.get("Range", "bytes=0-")[6:].split("-")
            start, end = int(first), min(int(last) + 1, end) if last else end
        headers = {"ETag": f'"{mock.etag(name)}"', "X-Repo-Commit": mock.commit} | mock.headers
        if self.server is mock.storage:
            headers = {"ETag": f'"{"5" * 64}"'}
        partial = (start, end) != (0, len(content))
        if partial:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        self.answer(206 if partial else 200, headers, content[start:end], cut)

    def redirect(self, name):
        mock = self.server.mock
        headers = {"X-Repo-Commit": mock.commit, "X-Linked-ETag": f'"{mock.etag(name)}"'}
        location = f"/content/{quote(name)}?signature=1"
        if in_lfs(name):
            headers["X-Linked-Size"] = len(mock.files[name])
            location = f"http://127.0.0.1:{mock.storage.server_port}{location}"
        self.answer(302 if in_lfs(name) else 307, headers | {"Location": location} | mock.headers, b"Found")

    def do_GET(self):
        mock, path = self.server.mock, unquote(urlsplit(self.path).path)
        authorization, on_storage = self.headers["Authorization"], self.server is mock.storage
        mock.requests.append(Request(self.command, path, on_storage, authorization, self.headers["Range"]))
        resolving = path.startswith(f"/{mock.repo}/resolve/main/")
        name = path.removeprefix(f"/{mock.repo}/resolve/main/").removeprefix("/content/")

        if intrusion := mock.intrusions.pop(len(mock.requests) - 1, None):
            intrusion(self, name)
        elif path == f"/api/models/{mock.repo}/revision/main":
            listing = {"sha": "0" * 40, "siblings": [{"rfilename": file} for file in mock.files]}
            self.answer(200, body=mock.listing or json.dumps(listing).encode())
        elif path.startswith("/api/models/private/"):
            self.answer(401)
        elif "/old-name/" in path:
            self.answer(307, {"Location": self.path.replace("/old-name/", "/repo/")})
        elif name not in mock.files:
            self.answer(404, body=b"Not found")
        elif mock.token and not on_storage and authorization != f"Bearer {mock.token}":
            self.answer(403 if authorization else 401, {"X-Error-Code": "GatedRepo"})
        elif resolving and not mock.direct:
            self.redirect(name)
        elif mock.faults and self.command == "GET" and in_lfs(name):
            mock.faults.pop(0)(self, name)
        else:
            self.send_content(name)

    do_HEAD = do_GET
