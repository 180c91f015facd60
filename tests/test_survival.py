"""Whatever stops a run, the same command ends it as if nothing had."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLOAT32, ROOT, TINY, contents, environment, flags, train_args
from jobs import job

from fsl_jax.evaluation import assessment
from fsl_jax.main import main
from fsl_jax.runtime import signals
from fsl_jax.training import step


def outcome(run):
    """The results, and of each stage's last checkpoint the curve and the arrays' checksums."""
    found = {"results": json.loads((run / "results.json").read_text())["results"]}
    for stage in (run / "checkpoints").iterdir():
        about = json.loads((stage / f"{newest(stage)}/about/metadata").read_text())
        found[stage.name] = about["curve"], about["checksums"]["latest"], about["checksums"]["best"]
    return found


def newest(stage):
    return max((int(path.name) for path in stage.glob("*") if path.name.isdigit()), default=0)


@pytest.fixture
def after_step(monkeypatch):
    """Has `action(state, metrics)` follow the n-th step from now, and replace it if it returns."""
    fitting_step = step.fitting_step

    def arrange(n, action):
        counter = itertools.count(1)

        def make(*arguments):
            def take(state, batch, take_step=fitting_step(*arguments)):  # noqa: B008
                taken = take_step(state, batch)
                return (next(counter) == n and action(*taken)) or taken

            return take

        monkeypatch.setattr(step, "fitting_step", make)

    return arrange


def test_signals_and_damage_change_nothing(finished_run, tmp_path, after_step, capsys):
    expected, command = outcome(finished_run("can")), train_args("can", tmp_path)
    after_step(1, lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(command) == 143
    assert "Stopped by SIGTERM. pretrain step 1 is saved" in capsys.readouterr().err

    after_step(3 + 2, lambda *_: signal.raise_signal(signal.SIGINT))
    assert main([*command, "--config.checkpoint_every=1"]) == 130
    printed = capsys.readouterr()
    assert "pretrain: found step 1 of 4" in printed.out
    assert "Stopped by Ctrl-C. train step 2 is saved" in printed.err

    for path in contents(tmp_path / "checkpoints/train/2/latest"):
        path.write_bytes(b"")
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "2 is damaged. Falling back to step 1." in printed and "train: found step 1" in printed
    assert outcome(tmp_path) == expected


def test_only_a_second_ctrl_c_does_not_wait():
    before = signal.getsignal(signal.SIGTERM)
    with signals.deferred() as noted:
        assert not noted()
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert noted() == signal.SIGTERM
        with pytest.raises(signals.Stopped):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == before


def exhaust_memory(*_):
    """A petabyte is more than the address space, so XLA itself fails, and at once."""
    jax.jit(lambda x: jnp.full((2**24, 2**24), x))(1.0).block_until_ready()


def nan_weights(state, metrics):
    return state._replace(weights=jax.tree.map(lambda x: x * np.nan, state.weights)), metrics


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda state, metrics: (state, metrics | {"loss": np.inf}), "loss is not finite by train"),
        (nan_weights, r"weight is not finite by train step 2\. .*train\.learning_rate"),
        (exhaust_memory, r"Memory ran out .*backbone\.remat.*train\.episodes_per_step"),
    ],
)
def test_a_failed_step_leaves_the_last_checkpoint(
    finished_run, tmp_path, after_step, capsys, fault, message
):
    run = shutil.copytree(finished_run("can"), tmp_path / "run")
    shutil.rmtree(run / "checkpoints/train")
    after_step(2, fault)
    assert main(train_args("can", run, {"checkpoint_every": 1})) == 1
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert [path.name for path in (run / "checkpoints/train").iterdir()] == ["1"]


def test_a_test_that_is_stopped_keeps_the_results(finished_run, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(finished_run("can"), tmp_path / "run")
    before = contents(run)
    for fault, status, message in [
        (exhaust_memory, 1, "data.device_gb"),
        (lambda *_: signal.raise_signal(signal.SIGTERM), 143, "Stopped by SIGTERM"),
    ]:
        monkeypatch.setattr(assessment, "outcomes", fault)
        assert main(["eval", f"--workdir={run}"]) == status
        assert message in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.slow
def test_sigkill_at_random_moments():
    command = [sys.executable, ROOT / "benchmarks/kills.py", "--kills=2"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=1800)
    assert done.returncode == 0, done.stderr
    assert "Identical to the unbroken run after 2 kills" in done.stdout


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--processes=2", "together"),
        ("--coordinator=127.0.0.1 --processes=2 --process-id=0", "HOST:PORT"),
        ("--coordinator=127.0.0.1:1 --processes=2 --process-id=2", "below --processes=2"),
    ],
)
def test_mistaken_job_flags(tmp_path, capsys, given, message):
    assert main([*train_args("can", tmp_path), *given.split()]) == 1
    assert message in capsys.readouterr().err


def test_distributed_outside_a_cluster(tmp_path, monkeypatch, capsys):
    def no_cluster(**options):  # the real one would ask a cloud's metadata server
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", no_cluster)
    assert main(["eval", f"--workdir={tmp_path}", "--distributed"]) == 1
    assert "found no Cloud TPU, Slurm or Open MPI job" in capsys.readouterr().err


PAIR = FLOAT32 | {
    "pretrain.steps": 0,
    "train.steps": 150,
    "train.optimizer": "sgd",
    "train.validations": 2,
    "checkpoint_every": 10,
}


def pair(*commands):
    return job([["-m", "fsl_jax.main", *command] for command in commands])


def wait_for_a_checkpoint(run, leader):
    before = newest(run / "checkpoints/train")
    while newest(run / "checkpoints/train") == before:
        assert leader.poll() is None, leader.finish()
        time.sleep(0.005)


@pytest.mark.slow
def test_a_job_of_two_processes(tmp_path):
    unbroken, run, moved, unused = (tmp_path / name for name in ("a", "b", "c", "unused"))

    def training(directory):
        # The worker's directory differs only to show that it never touches it.
        return pair(*(train_args("protonet", own, PAIR) for own in (directory, unused)))

    with training(unbroken) as (leader, worker):
        assert "2 x cpu" in leader.finish()
        assert not re.search("accuracy|step", worker.finish())

    with training(run) as (leader, worker):
        wait_for_a_checkpoint(run, leader)
        worker.kill()
        printed = leader.finish(1)
        assert "Lost contact with another process" in printed and "Traceback" not in printed

    with training(run) as (leader, worker):
        wait_for_a_checkpoint(run, leader)
        worker.terminate()  # as when one host of many is preempted
        for printed in (leader.finish(143), worker.finish(143)):
            assert f"train step {newest(run / 'checkpoints/train')} is saved" in printed
    shutil.copytree(run, moved)

    with training(run) as processes:
        for process in processes:
            process.finish()
    assert outcome(run) == outcome(unbroken)

    # On another number of devices, sums are rounded in another order.
    assert main(train_args("protonet", moved, PAIR)) == 0
    losses = [[point["loss"] for point in outcome(one)["train"][0]] for one in (moved, unbroken)]
    np.testing.assert_allclose(*losses, rtol=1e-3)

    (alone,) = outcome(moved)["results"]
    with pair(*(["eval", f"--workdir={own}"] for own in (moved, unused))) as processes:
        for process in processes:
            process.finish()
    (together,) = outcome(moved)["results"]
    assert (together["accuracy"], together["device"]) == (alone["accuracy"], "2 x cpu")
    assert not unused.exists()


def test_a_sweep_as_a_job_of_two_processes(tmp_path):
    words = [
        "sweep",
        "can-table2",
        "--dataset=glyphs",
        "--recipe=small",
        "--rows=can-protonet-metric",
    ]
    words += flags(TINY | {"pretrain.steps": 0, "train.steps": 0})
    with pair(*([*words, f"--workdir={tmp_path / name}"] for name in "ab")) as (leader, worker):
        assert "| 1-shot" in leader.finish() and "1-shot" not in worker.finish()
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
