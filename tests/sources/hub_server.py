"""A loopback stand-in for huggingface.co, with just what the real client asks of it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_granted"
GATED_REASON = "Access to model is restricted. You must have access to it."
ADDRESS = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/[^/]+/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    """A repository is a folder under the server's root. Those of the owner `gated` list their files, but no more."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        asked = ADDRESS.fullmatch(unquote(urlsplit(self.path).path))
        self.server.requests.append(self.path)
        if not asked or not (folder := self.server.root / asked[1]).is_dir():
            return self.reply(401, X_Error_Message="Invalid username or password.")  # as the hub answers a stranger
        repo, action, name = asked.groups()
        if action == "resolve":
            if repo.startswith("gated/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.reply(401, X_Error_Code="GatedRepo", X_Error_Message=GATED_REASON)
            return self.send_file(folder / name)
        entries = [self.entry(folder, file) for file in sorted(folder.rglob("*")) if file.is_file()]
        if action == "tree":
            answer = entries
        elif action == "paths-info":
            answer = [entry for entry in entries if entry["path"] in form["paths"]]
        else:
            siblings = [{"rfilename": entry["path"], "size": entry["size"]} for entry in entries]
            answer = {"id": repo, "sha": self.server.commit, "siblings": siblings}
        return self.reply(200, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def entry(self, folder, file):
        size = self.server.claimed_sizes.get(file.name, file.stat().st_size)
        return {"type": "file", "path": file.relative_to(folder).as_posix(), "oid": self.server.commit, "size": size}

    def send_file(self, file):
        if not file.is_file():
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.server.commit)
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X_Repo_Commit": self.server.commit}
        if part := re.fullmatch(r"bytes=0-(\d+)", self.headers["Range"] or ""):
            self.server.peeked += int(part[1]) + 1
            return self.reply(206, data[: int(part[1]) + 1], **headers)
        if self.command == "GET":
            self.server.downloads.append(file.name)
        return self.reply(200, data, **headers)


@contextmanager
def serving(root):
    """The server notes `requests`, whole `downloads`, and how many bytes were `peeked` at with range requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.commit, server.claimed_sizes = root, "1" * 40, {}
        server.requests, server.downloads, server.peeked = [], [], 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
