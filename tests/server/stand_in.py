"""A server on loopback that answers as a test tells it to, and notes what it was sent."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(content):
    return f"data: {json.dumps(content, ensure_ascii=False)}\r\n\r\n".encode()


def chunk(text, finish_reason=None):
    return event({"choices": [{"text": text, "finish_reason": finish_reason}]})


def ending(body, tokens=None):
    prompt = body.get("prompt") or body["messages"][0]["content"]
    usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": tokens or body["max_tokens"]}
    return chunk("", "length") + event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"


def well(body):
    return [*[chunk("é")] * body["max_tokens"], ending(body)]


@contextlib.contextmanager
def stand_in(answer, models=("m",)):
    """`answer(body)` gives an HTTP status or the pieces of a stream. Yields the URL, and the list of bodies."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def start(self, status, content=b""):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            self.start(200, json.dumps({"data": [{"id": name} for name in models]}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body := body | {"path": self.path, "key": self.headers["Authorization"]})
            if isinstance(pieces := answer(body), int):
                self.start(pieces, json.dumps({"error": {"message": f"No\x1b[2J, {body['key']}"}}).encode())
                return
            self.start(200)
            with contextlib.suppress(OSError):
                for piece in pieces:
                    self.wfile.write(piece)

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()
