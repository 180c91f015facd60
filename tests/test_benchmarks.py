"""launch/gpu_results.sh with every part at a tiny size, and the plan for an H100."""

import importlib
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest
import stored
from helpers import ROOT, TINY, environment

from fsl_jax.config import checks, loading

PEERS = ("torch", "torchvision", "easyfsl", "transformers")
RUNS = {"cifar_fs": ["ssformers-cifar_fs"]}
PEERS_OF_PART = {
    "speed": {"PyTorch tuned", "PyTorch as published"},
    "speed_heads": {"PyTorch tuned"},
    "speed_steps": {"PyTorch tuned", "PyTorch as published"},
    "speed_rest": {"easyfsl", "transformers tuned", None},
}
ALIKE = {  # these differ from a part above in a few words
    "paper": "configs/ssformers.py:cifar_fs,paper",
    "fc100": "configs/ssformers.py:fc100,fast",
    "can": "configs/can.py:cifar_fs,fast",
    "speed_steps_5": "--parts steps --only [35]-shot",
}
# A GPU belongs to the first process that opens it, so that one may start no other Python.
ONE_PROCESS_AT_A_TIME = """
import sys

def refuse(event, arguments):
    if event == "subprocess.Popen" and "python" in str(arguments[0]):
        bridge = sys.modules.get("jax._src.xla_bridge")
        assert not (bridge and bridge.backends_are_initialized()), "the device is held"

sys.addaudithook(refuse)
"""


@pytest.fixture
def gpu_results(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ONE_PROCESS_AT_A_TIME)
    env = environment() | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "JAX_COMPILATION_CACHE_DIR": f"{os.environ['FSL_JAX_CACHE']}/compiled",
    }

    def run(*words):
        command = [ROOT / "launch/gpu_results.sh", "--tiny", *words]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return tmp_path / "runs/tiny"

    return run


def test_the_parts_below_are_all_of_them():
    usage = subprocess.check_output([ROOT / "launch/gpu_results.sh", "--help"], text=True)
    listed = {line.split()[0] for line in usage.splitlines() if line.startswith("  ")}
    assert listed == {*RUNS, *PEERS_OF_PART, *ALIKE}
    for part, words in ALIKE.items():
        command = [ROOT / "launch/gpu_results.sh", "--dry-run", part]
        assert words in subprocess.check_output(command, text=True).replace("\\", "")


@pytest.mark.parametrize("part", RUNS)
@pytest.mark.slow
def test_a_part_that_trains(part, gpu_results, tmp_path):
    planes = np.random.default_rng(0).integers(0, 256, (700, 3072), np.uint8)
    labels = np.arange(700) % 100
    records = np.column_stack([labels // 5, labels, planes]).astype(np.uint8)
    stored.write(tmp_path / "cifar/fine_label_names.txt", "\n".join(stored.CIFAR_NAMES))
    stored.write(tmp_path / "cifar/train.bin", records[:600].tobytes())
    stored.write(tmp_path / "cifar/test.bin", records[600:].tobytes())
    out = gpu_results("--data", "cifar", part)
    for run in RUNS[part]:
        assert json.loads((out / run / "results.json").read_text())["results"][0]["episodes"] == 2


@pytest.mark.skipif(not all(map(find_spec, PEERS)), reason='needs pip install ".[bench]"')
@pytest.mark.parametrize("part", PEERS_OF_PART)
@pytest.mark.slow
def test_a_part_that_times(part, gpu_results):
    """Each peer also has to reproduce fsl_jax's outputs before it is timed."""
    rows = json.loads((gpu_results(part) / f"{part}.json").read_text())["rows"]
    assert {row["peer"] for row in rows} == PEERS_OF_PART[part]
    assert all(row["fsl_jax"]["median_seconds"] > 0 for row in rows)


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


HLO = """
%convolve (x: bf16[8,4,4,16], k: bf16[32,3,3,16]) -> bf16[8,4,4,32] {
  %x = bf16[8,4,4,16]{3,2,1,0} parameter(0)
  %k = bf16[32,3,3,16]{3,2,1,0} parameter(1)
  ROOT %c.1 = bf16[8,4,4,32]{3,2,1,0} convolution(%x, %k), dim_labels=b01f_o01i->b01f
}

%body (m: f32[5,7]) -> f32[5,5] {
  %m = f32[5,7]{1,0} parameter(0)
  ROOT %d = f32[5,5]{1,0} dot(%m, %m), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}

ENTRY %main (x: bf16[8,4,4,16]) -> f32[5,5] {
  %x = bf16[8,4,4,16]{3,2,1,0} parameter(0)
  %k = bf16[32,3,3,16]{3,2,1,0} parameter(1)
  %table = u8[1000,50]{1,0} parameter(2)
  %rows = s32[2]{0} parameter(3)
  %g = u8[2,50]{1,0} gather(%table, %rows), offset_dims={1}
  %f = bf16[8,4,4,32]{3,2,1,0} fusion(%x, %k), calls=%convolve
  ROOT %w = f32[5,5]{1,0} while(%g), body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_the_plan_counts_kernels_traffic_and_arithmetic(benchmark_module):
    plan = benchmark_module("xla_plan")
    gather, convolution, *products = plan.kernels(HLO)
    assert gather == (100 + 8 + 100, 0)
    seconds = 2 * (8 * 4 * 4 * 32) * (9 * 16) / plan.PEAK_FLOPS["bf16"]
    assert convolution == (2 * (2048 + 4608 + 4096), pytest.approx(seconds))
    assert products == 3 * [(4 * (35 + 35 + 25), 2 * 25 * 7 / plan.PEAK_FLOPS["f32"])]


@pytest.mark.slow
def test_the_plan_compiles_each_program_of_a_run(benchmark_module):
    """For this CPU, since the GPU's compiler takes 4.6 GB."""
    plan = benchmark_module("h100_plan")
    assert all(loading.load(spec) for spec in plan.shipped_recipes())
    settings = checks.settings(loading.load("configs/can.py", TINY))
    with plan.compiling_for(jax.devices()[0]):
        rows = [plan.plan(program) for program in plan.programs(settings)]
    assert [row["program"].split()[0] for row in rows] == ["pretrain", "train", "embedding,", "20"]
    assert all(row["kernels"] > 5 and row["floor_ms"] > 0 for row in rows)
    assert [row["convolution_percent"] is None for row in rows] == [False, False, False, True]
