"""What saves time or memory changes no result, and leaves the host program as it was."""

import functools
import platform
import subprocess
import sys
import threading

import chex
import jax
import numpy as np
import on_devices
import pytest
from helpers import TINY, environment, train_args

from fsl_jax.data.sampling import Task
from fsl_jax.evaluation.assessment import BASELINE, episode_flops
from fsl_jax.heads import ssformers
from fsl_jax.layers import cpu_convolution
from fsl_jax.main import main
from fsl_jax.runtime import devices, overlap, parallel, sharing
from fsl_jax.types import Bound
from fsl_jax.workdir import Workdir


@pytest.mark.parametrize("share", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize(("queries", "positions"), [(1, 1), (3, 2), (23, 7)])
def test_aligning_only_the_kept_patches_gives_the_same_logits(share, queries, positions):
    rng = np.random.default_rng(queries)
    real = np.arange(9) < np.array([[9], [4], [1]])
    query_v, support_v, relation = (
        rng.normal(size=shape).astype("f")
        for shape in [(queries, positions, 12), (3, 9, 12), (queries, positions, 3, 9)]
    )
    kept, support_v = rng.random((queries, positions)) < share, support_v * real[..., None]
    norms = np.linalg.norm(query_v, axis=-1)

    weights = np.exp(relation * kept[..., None, None]) * real
    aligned = np.einsum("qpnj,njc->nqpc", weights, support_v)
    aligned /= np.linalg.norm(aligned, axis=-1, keepdims=True)
    cosines = np.einsum("qic,nqpc->nqip", query_v / norms[..., None], aligned)
    for matching in (ssformers.sparse_matching, ssformers.dense_matching):
        found = jax.jit(matching)(query_v, 1 / norms, support_v, relation, kept, real)
        np.testing.assert_allclose(found, cosines.max(-1).sum(-1), atol=1e-5)


def test_mapped_episodes_all_take_the_matching_that_suits_their_masks(monkeypatch):
    monkeypatch.setattr(ssformers, "sparse_matching", lambda *_: 0.0)
    monkeypatch.setattr(ssformers, "dense_matching", lambda *_: 1.0)
    is_dense = jax.vmap(lambda kept: ssformers.patch_matching(kept, kept))
    for counts, expected in (([0, 0, 5], 0), ([0, 9, 9], 1)):
        np.testing.assert_array_equal(is_dense(np.arange(10) < np.c_[counts]), [expected] * 3)


def test_the_first_caller_makes_a_shared_change_and_the_last_undoes_it():
    events = []

    @sharing.shared
    def change():
        events.append("made")
        yield
        events.append("undone")

    with pytest.raises(ZeroDivisionError), change():
        with change():
            pass
        events.append("between")
        _ = 1 / 0
    assert events == ["made", "between", "undone"]


@pytest.mark.slow
def test_a_step_recomputes_its_activations_only_if_memory_is_short(tmp_path, monkeypatch, capsys):
    assert main(train_args("can", tmp_path / "roomy")) == 0
    assert "recomputing" not in capsys.readouterr().out
    monkeypatch.setattr(devices, "memory_bytes", lambda: 10_000)
    programs, compiled = [], parallel.Mapped.__call__
    monkeypatch.setattr(parallel.Mapped, "__call__", lambda *a: programs.append(a) or compiled(*a))
    assert main(train_args("can", tmp_path / "short")) == 0
    assert capsys.readouterr().out.count("recomputing activations") == 2
    runs = (Workdir(tmp_path / name).trained().weights for name in ("roomy", "short"))
    chex.assert_trees_all_close(*runs, atol=2e-3)
    first_step, *arguments = programs[0]
    assert "remat" in str(jax.make_jaxpr(functools.partial(compiled, first_step))(*arguments))


def test_flops_are_the_plain_convolutions(monkeypatch):
    for least in ("LEAST_CHANNELS", "LEAST_PIXELS", "LEAST_PRODUCTS"):
        monkeypatch.setattr(cpu_convolution, least, 0)
    sizes = {"backbone.widths": (64,) * 4, "backbone.pools": 0, "features.size": 32}
    objective, state = on_devices.set_up("can", sizes)
    encoder, task = Bound(objective.model.encoder, state.weights["encoder"]), Task(2, 1, 1)
    by_hand = task.images * 2 * 32 * 32 * 9 * 64 * (3 + 3 * 64)
    # XLA leaves out the products with padding.
    assert episode_flops(encoder, BASELINE, task, 32) == pytest.approx(by_hand, rel=0.05)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("count", [0, 1, 20])
def test_overlapped_calls_keep_their_order(on_cpu, count, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: on_cpu)
    threads, call = [], parallel.Mapped.__call__
    monkeypatch.setattr(overlap, "CORES", 2)
    monkeypatch.setattr(
        parallel.Mapped, "__call__", lambda *a: threads.append(threading.get_ident()) or call(*a)
    )
    items = ((str(i), np.float32([i])) for i in range(count))
    found = overlap.overlapped(parallel.Mapped(lambda factor, x: factor * x), np.float32(2), items)
    assert list(found) == [(str(i), 2 * i) for i in range(count)]
    assert (len(set(threads)) > 1) == (on_cpu and count > 1)


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda x: jax.lax.top_k(x @ x, 1), 4),
        (jax.numpy.linalg.cholesky, 1),  # two at once could wait for each other for ever
        (jax.numpy.fft.fft, 1),
        (lambda x: jax.numpy.sort(jax.numpy.tile(x, (2**12, 2**12)))[::99, ::99], 1),  # 1 GB
    ],
)
def test_only_small_programs_of_xlas_own_run_side_by_side(function, calls, monkeypatch):
    monkeypatch.setattr(overlap, "CORES", 4)
    assert overlap.calls_at_once(jax.jit(function).lower(np.eye(4, dtype="f")).compile()) == calls


def test_a_cpus_memory_is_its_containers(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(devices, "GROUPS", tmp_path)
    assert devices.memory_bytes() > 1e8
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("4000\n")
    assert devices.memory_bytes() == 2000


HOST_PROGRAM = """
import ast, ctypes, os, sys
import jax
from fsl_jax import experiment
from fsl_jax.config import loading

before = dict(jax.config.values)
experiment.run(loading.load("configs/can.py", ast.literal_eval(sys.argv[1])), "run")
kept = os.listdir("cache/compiled")
assert kept, "the run should keep its programs"
jax.jit(lambda x: x * 3 + 1)(2.0)
assert os.listdir("cache/compiled") == kept, "the host's should stay out of that cache"
assert all(jax.config.values[name] == before[name] for name in before if "cache_dir" in name)

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
assert libc.malloc(2**28) > libc.sbrk(0), "a large block should be mapped again"
assert libc.malloc(2**23) < libc.sbrk(0), "and one of middle size should not"
"""
STRAYS = """
import ctypes, time
from fsl_jax.runtime.memory import reusing_freed_memory

libc, size = ctypes.CDLL(None), 2**27
libc.malloc.restype = ctypes.c_void_p
with reusing_freed_memory():
    for number in range(8):  # each block is a little too large for the hole of the one before
        block, _ = (ctypes.c_void_p(libc.malloc(n + 2**22 * number)) for n in (size, size // 2))
        for start in range(0, size, 2**23):
            ctypes.memset(block.value + start, 1, 2**23)
            time.sleep(0.01)
        libc.free(block)
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 / size)
"""
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc only")


@needs_glibc
def test_a_run_from_python_keeps_its_programs_and_restores_the_hosts_settings(tmp_path):
    options = repr(TINY | {"pretrain.steps": "0", "train.steps": "0"})
    env = environment() | {"FSL_JAX_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", HOST_PROGRAM, options], cwd=tmp_path, env=env, check=True)


@needs_glibc
def test_blocks_that_the_allocator_cannot_reuse_go_back_to_the_kernel():
    blocks_at_once = float(subprocess.check_output([sys.executable, "-c", STRAYS]))
    assert blocks_at_once < 4  # all 8, if none went back
