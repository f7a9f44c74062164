import pytest

import workbench as wb
from tests.server.clients import CHAT_TEMPLATE, Http
from tests.support import rewrite
from workbench import lab


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("WORKBENCH_API_KEY", raising=False)


@pytest.fixture(scope="session")
def chat_model(odd_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "odd.gguf"
    return wb.load(rewrite(odd_file, path, {"tokenizer.chat_template": CHAT_TEMPLATE}))


@pytest.fixture
def alone(chat_model):
    """Another engine than the server's, for what a request gets alone."""
    return wb.Engine(chat_model, context=512)


@pytest.fixture(scope="module")
def url(chat_model):
    with lab.serving(wb.Engine(chat_model, context=2048, max_model_len=512)) as url:
        yield url


@pytest.fixture
def http(url):
    return Http(url)
