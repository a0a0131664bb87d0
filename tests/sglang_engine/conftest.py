"""These tests run real SGLang, in the environment that `make test-sglang` installs."""

import functools
import importlib.util
import os
from pathlib import Path

import pytest
from support import programs

from kvd.bench.sglang_server import VARIABLES


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(scope="session", autouse=True)
def sglang():
    if not importlib.util.find_spec("sglang"):
        programs.missing("SGLang is not installed; `make test-sglang` installs it")
    os.environ.update(VARIABLES)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    @functools.cache
    def make(kind="llama", seed=0):
        from support import models

        return Path(models.make(kind, tmp_path_factory.mktemp("model"), seed))

    return make
