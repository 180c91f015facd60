import contextlib
import gc
import os
import tempfile
from pathlib import Path

import pytest

# Before JAX is imported, and inherited by the programs that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("FSL_JAX_CACHE", str(Path(tempfile.gettempdir(), "fsl_jax_test_cache")))
# Most programs here are tiny, and take far longer to optimise than to run.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["FSL_JAX_CIFAR_URL"] = "http://127.0.0.1:1/"  # no test may reach the real server

import jax
from albums import SMALL, write_classes, write_dinov2
from helpers import PRETRAINING, reduced_run, train_args
from predicting import NAMES

from fsl_jax import runtime
from fsl_jax.classifier import storage
from fsl_jax.main import main
from fsl_jax.runtime import caches

runtime.reuse_freed_memory()
gc.set_threshold(100_000)  # as the command line does


@pytest.fixture(scope="session", autouse=True)
def compilation_cache():
    with caches.compilation_cache():
        yield


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Method -> the directory of a tiny finished run on the built-in data. Copy it to change it."""
    runs = {}

    def run(method):
        if method not in runs:
            runs[method] = tmp_path_factory.mktemp(method) / "run"
            with compiling(optimised=False):
                assert main(train_args(method, runs[method])) == 0
        return runs[method]

    return run


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A run with one vector per image, and no episodic stage."""
    workdir = tmp_path_factory.mktemp("pretrained") / "run"
    with compiling(optimised=True):
        reduced_run("simpleshot", workdir, PRETRAINING)
    return workdir


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty folder for data, and an empty cache."""
    monkeypatch.setenv("FSL_JAX_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_dinov2(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def network(weights):
    return storage.open_classifier(weights, None, SMALL).network


@pytest.fixture
def among_photos(tmp_path, monkeypatch):
    """Work in a folder that holds what `predicting.predict` reads."""
    monkeypatch.chdir(tmp_path)
    write_dinov2(Path("weights"))
    write_classes(Path("examples"), NAMES, 3)
    write_classes(Path("photos"), NAMES, 2, first=100)


@pytest.fixture
def optimised(monkeypatch):
    """Compile as users do, here and in subprocesses: for tests that train, or that it bears on."""
    with compiling(optimised=True):
        monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
        yield


@contextlib.contextmanager
def compiling(optimised):
    """The two ways round differently, so neither may use the other's programs."""
    before = jax.config.values["jax_disable_most_optimizations"]

    def disable(value):
        if before == optimised:
            jax.config.update("jax_disable_most_optimizations", value)
            jax.clear_caches()

    disable(not optimised)
    yield
    disable(before)


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    """Each holds memory mappings, of which Linux allows a process only 65,530 by default."""
    yield
    jax.clear_caches()
