import hashlib
import os
import signal
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

from shardsmith.launch.launcher import WORKER, Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and idle threads spin
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with Ctrl-C ignored


def pytest_addoption(parser):
    parser.addoption("--slice", type=int, help="Run only this many of the selected tests, chosen by the source.")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    mark_later_cases_as_long(items)
    yield  # pytest selects by markers
    if (size := config.getoption("slice")) is not None:
        keep_a_slice(config, items, size)


def mark_later_cases_as_long(items):
    cases = Counter()
    for item in items:
        marker = item.get_closest_marker("long_after")
        if marker and not any(map(item.get_closest_marker, ("sweep", "integration"))):
            cases[item.function] += 1
            if cases[item.function] > marker.args[0]:
                item.add_marker("long")


def keep_a_slice(config, items, size):
    """Each commit that changes the source gets another slice. It goes by content, so a rebase repeats a failure."""
    source = hashlib.sha256()
    for file in sorted((config.rootpath / "src").rglob("*.py")):
        source.update(file.read_bytes())
    drawn = sorted(items, key=lambda item: hashlib.sha256(source.digest() + item.nodeid.encode()).digest())
    config.hook.pytest_deselected(items=drawn[size:])
    items[:] = [item for item in items if item in drawn[:size]]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tokens and profiles out of the user's cache. Downloaded models and built kernels stay there."""
    usual = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    os.environ.setdefault("HF_HOME", str(usual / "huggingface"))
    # One folder for each PyTorch: 2.16 leaves a lock file there, for whose removal 2.11 would wait forever.
    extensions = usual / "torch_extensions" / f"shardsmith-tests-{version('torch')}"
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(extensions))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def launcher():
    """One fork server for all tests, so that starting ranks costs no imports."""
    helpers = ["on_ranks", "reference", "claiming", "orders"]
    with Launcher([WORKER, *(f"support.{name}" for name in helpers)]) as shared:
        yield shared


@pytest.fixture(scope="session")
def devices(launcher):
    """The kind of device that the trainer would pick, and how many there are."""
    return launcher.run(f"{WORKER}:count_devices", "auto")[0]


@pytest.fixture(scope="session")
def card(devices):
    """An accelerator for the test's own process."""
    from shardsmith.devices.accelerator import claim

    if devices[0] == "cpu":
        pytest.skip("needs an accelerator")
    return claim(devices[0]).device


@pytest.fixture(scope="session")
def test_data():
    if not (folder := os.environ.get("SHARDSMITH_TEST_DATA")):
        pytest.skip("SHARDSMITH_TEST_DATA does not name the folder of real datasets and published runs")
    return Path(folder)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from support.configs import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus") / "documents.jsonl")


@pytest.fixture(scope="session")
def run_train(launcher):
    """`shardsmith.train`, on the shared fork server. Returns the lines of metrics."""
    from support.configs import read_metrics

    from shardsmith.supervisor.training import train_with

    def run(config, step=None, allow_changes=False):
        train_with(launcher, config, step, allow_changes, None)
        return read_metrics(config.run.dir)

    return run
