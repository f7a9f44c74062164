"""A loopback stand-in for huggingface.co, with just what the real client asks of it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 40
TOKEN = "hf_granted"
GATED_REASON = "Access to model is restricted. You must have access to it."


class Handler(BaseHTTPRequestHandler):
    """A repository is a folder under the server's root. Those of the owner `gated` list their files, but no more."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(tree|resolve)/[^/]+/?(.*)", path)
        if not asked or not (folder := self.server.root / asked[1]).is_dir():
            self.reply(401, X_Error_Message="Invalid username or password.")  # as the hub answers a stranger
        elif asked[2] == "tree":
            self.reply(200, json.dumps([self.entry(folder, file) for file in sorted(folder.rglob("*"))]).encode())
        elif asked[1].startswith("gated/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, X_Error_Code="GatedRepo", X_Error_Message=GATED_REASON)
        else:
            self.send_file(folder / asked[3])

    do_HEAD = do_GET

    def entry(self, folder, file):
        entry = {"type": "file" if file.is_file() else "directory", "path": file.relative_to(folder).as_posix()}
        return entry | {"oid": COMMIT, "size": self.server.claimed_sizes.get(file.name, file.stat().st_size)}

    def send_file(self, file):
        if not file.is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": COMMIT}
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, data[: int(part[1]) + 1], **headers)
        if self.command == "GET":
            self.server.downloads.append(file.name)
        return self.reply(200, data, **headers)


@contextmanager
def serving(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.downloads, server.claimed_sizes = root, [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
