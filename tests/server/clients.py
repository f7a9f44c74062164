"""A plain HTTP client, which sends what OpenAI's SDK would refuse to."""

import json
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content | replace('/quiet', '') }}{{ eos_token }}{% endfor %}"
)


class Http:
    def __init__(self, url):
        self.place = urlsplit(url).netloc

    def send(self, path, body=None, **headers):
        """Return the open connection."""
        connection = HTTPConnection(self.place, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def raw(self, path, body=None, **headers):
        connection = self.send(path, body, **headers)
        try:
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def __call__(self, path, body=None, **headers):
        status, text = self.raw(path, body, **headers)
        return status, json.loads(text)

    def metrics(self):
        families = text_string_to_metric_families(self.raw("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if "le" not in sample.labels]
        return {
            (s.name.removeprefix("vllm:") + " " + s.labels.get("finished_reason", "")).strip(): s.value for s in samples
        }

    def wait_for(self, **wanted):
        for _ in range(2000):
            if wanted.items() <= (found := self.metrics()).items():
                return found
            time.sleep(0.01)
        raise AssertionError(f"{wanted} never came: {found}")
