import re

import pytest

import workbench as wb
from workbench.model.config import Config
from workbench.model.formats import WEIGHT_TYPES
from workbench.sources.synth import write_random_model

# No size is a multiple of a tile, and the head size is not width ÷ heads.
ODD = Config(layers=2, width=96, ffn_width=160, heads=6, kv_heads=2, head_size=24, vocab_size=517, context=512)
# What a machine that .ci/run has set up may still lack.
EXPECTED_SKIPS = re.compile(
    r"needs an NVIDIA GPU|needs Windows|this CPU cannot run|in WORKBENCH_(VOCABULARIES|TRACES|CONFIGS|LLAMA_CPP)"
    r"|needs a newer llama\.cpp than conda"
)
# These take minutes. When two files run at a time, they go first, so that both workers end together.
SLOW_FILES = ("course", "colab", "targets", "browser", "sweep", "triton", "gpu_check")


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail a test that skips for an unexpected reason")
    parser.addoption("--all-on-colab", action="store_true", help="run every notebook on Colab's versions, not a sample")


def _fail_if_unexpected(report, config):
    if (
        report.skipped
        and config.getoption("strict_skips")
        and not EXPECTED_SKIPS.search(reason := str(report.longrepr))
    ):
        report.outcome = "failed"
        report.longrepr = f"Unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_unexpected((yield), collector.config)


@pytest.fixture(scope="session")
def odd_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "odd.gguf"
    write_random_model(ODD, "odd", WEIGHT_TYPES["f32"], path)
    return path


@pytest.fixture(scope="session")
def model(odd_file):
    return wb.load(odd_file, "f16")


@pytest.fixture
def engine(model):
    return wb.Engine(model, context=256)
