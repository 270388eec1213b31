"""The tests in this folder run on the null GPU, which `make null-gpu` starts them on."""

import os
from pathlib import Path

import pytest
from support.null_gpu import LIBRARY_VARIABLE
from support.null_gpu.jobs import RANK_MODULE

from shardsmith.launch.launcher import WORKER, Launcher

pytest.register_assert_rewrite("support.null_gpu.checks")


def pytest_ignore_collect(collection_path):
    if LIBRARY_VARIABLE not in os.environ and collection_path.parent == Path(__file__).parent:
        return True
    return None


@pytest.fixture(scope="session")
def launcher():
    with Launcher([WORKER, RANK_MODULE]) as shared:
        yield shared


@pytest.fixture
def observe(launcher, tmp_path):
    return lambda job: job.observe(launcher, tmp_path)
