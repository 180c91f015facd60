"""launch/tpu.sh and launch/slurm.sh, against stand-ins that run their commands on this machine."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="the workers are Linux")

AWKWARD = ["a  b", "it's", '"$HOME"', "$(touch planted)", "`touch planted`", ";&|*\\", "é\n~", ""]
RUN = ["--config=configs/can.py:cifar_fs,small", "--workdir=gs://bucket/run"]
STAND_INS = {
    "gcloud": f'exec {shlex.quote(sys.executable)} -S "$TESTS/stand_ins/gcloud.py" "$@"',
    # In place of pip and uv, which would need the network.
    "python3": 'echo "$@" >>installs; mkdir -p venv/bin; cp "$STAND_INS/fsl-jax" venv/bin',
    "fsl-jax": """
        trap 'echo saved; exit 143' TERM
        echo started; printf '%s\\0' "$@" >partial; mv partial arguments
        for _ in $(seq "${WAITS:-0}"); do sleep 0.1; done
        [[ ! $SAVES ]] || touch "$FSL_JAX_PROGRESS"
        exit "${STATUS:-0}"
    """,
    "sbatch": 'echo "$@" >submitted; cat >job; SLURM_JOB_ID=7 bash job',
    "srun": 'echo "$SRUN_CPUS_PER_TASK" >cpus; exec "$@"',
    "ssh-agent": 'echo "agent $*" >>"$HOME/keys"; echo export AGENT=1',
    "ssh-add": '[[ $AGENT ]] || exit 2; [[ $1 != -T ]] && echo "add ${1##*/}" >>"$HOME/keys"',
    "scontrol": 'echo "$@" >controlled',
}


@pytest.fixture
def launch(tmp_path):
    """Runs a script in `tmp_path`, with the stand-ins first on the PATH."""
    folder = tmp_path / "stand ins"
    folder.mkdir()
    for name, body in STAND_INS.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    paths = {"CLOUD": tmp_path / "cloud", "STAND_INS": folder, "TESTS": ROOT / "tests"}
    paths["HOME"] = tmp_path
    paths["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"

    def run(script, *words, status=0, **variables):
        env = os.environ | {name: str(value) for name, value in (paths | variables).items()}
        done = subprocess.run(
            [ROOT / "launch" / script, *words],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def tpu(launch):
    return lambda command, *words, **options: launch(
        "tpu.sh", command, "pod", "--zone", "zone-a", "--wait=0.1", *words, **options
    )


@pytest.fixture
def workers(tmp_path):
    return [tmp_path / "cloud" / "pod" / worker / "fsl_jax" for worker in "01"]


def received(folder):
    """The arguments of the stand-in fsl-jax, once it has started."""
    for _ in range(6000):
        if (folder / "arguments").exists():
            break
        time.sleep(0.01)
    return (folder / "arguments").read_text().split("\0")[:-1]


def test_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent) or "shellcheck"
    scripts = sorted((ROOT / "launch").glob("*.sh"))
    done = subprocess.run([shellcheck, "-x", *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_tpu_from_creation_to_deletion(tpu, workers, tmp_path):
    (tmp_path / "my data").mkdir()
    (tmp_path / "my data" / "image").write_text("pixels")
    tpu("create", "--type=v5litepod-16", "--spot", "--create-flag=--network=n")
    made = (tmp_path / "cloud/pod/made").read_text()
    assert made == "v5litepod-16 v2-alpha-tpuv5-lite spot=True"
    assert "install first" in tpu("run", "--", *RUN, status=1)

    tpu("install", "--data=my data/")
    for worker in workers:
        assert (worker / "source/fsl_jax/main.py").exists() and (worker / "configs/can.py").exists()
        assert (worker / "data/my data/image").read_text() == "pixels"
        assert "./source[tpu]" in (worker / "installs").read_text()

    tpu("run", "--", *RUN, *AWKWARD, WAITS=3000)
    try:
        for worker in workers:
            assert received(worker) == [*RUN, *AWKWARD, "--distributed"]
        assert "going already" in tpu("run", "--", *RUN, status=1)
        assert "stop it first" in tpu("install", status=1)
    finally:
        tpu("stop")
    assert tpu("logs").split() == ["started", "saved"] * 2
    assert not list(tmp_path.rglob("planted"))

    assert "lost with the TPU" in tpu("run", "--", RUN[0], WAITS=5)
    assert tpu("logs").count("started") == 4  # it follows the run, and ends with it
    tpu("delete")
    assert not (tmp_path / "cloud/pod").exists()


def test_a_run_that_fails_is_no_success_and_copying_has_its_key(tpu, tmp_path):
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/google_compute_engine").touch()
    tpu("create", "--type=v4-16"), tpu("install")
    assert (tmp_path / "keys").read_text() == "agent -s\nadd google_compute_engine\nagent -k\n"
    assert "started" in tpu("run", "--wait=60", "--", *RUN, STATUS=1, status=1)
    tpu("logs", status=1)
    tpu("run", "--wait=60", "--", "sweep", "methods"), tpu("logs")


@pytest.mark.parametrize("state", ["PREEMPTED", "READY", None])
def test_resume_replaces_only_a_lost_tpu(tpu, workers, tmp_path, state):
    if state:
        tpu("create", "--type=v4-16")
        (tmp_path / "cloud/pod/state").write_text(state)
    tpu("resume", "--type=v4-16", "--spot", "--", *RUN)
    assert [received(worker) for worker in workers] == [[*RUN, "--distributed"]] * 2
    assert (tmp_path / "cloud/pod/made").read_text().endswith(f"spot={state != 'READY'}")


def test_resume_leaves_a_tpu_under_repair(tpu, tmp_path):
    tpu("create", "--type=v4-16")
    (tmp_path / "cloud/pod/state").write_text("REPAIRING")
    assert "is REPAIRING" in tpu("resume", "--type=v4-16", "--", *RUN, status=1)
    assert (tmp_path / "cloud/pod/state").read_text() == "REPAIRING"


def test_a_dry_run_prints_and_does_nothing(tpu, launch, tmp_path):
    printed = tpu("resume", "--type=v6e-8", "--project=p q", "--dry-run", "--", *RUN, "it's")
    commands = [shlex.split(line) for line in printed.splitlines()]
    verbs = [command[4] for command in commands]
    assert verbs == ["describe", "delete", "create", "ssh", "scp", "ssh", "ssh"]
    assert all(command[-2:] == ["--zone=zone-a", "--project=p q"] for command in commands)
    assert "it's" in shlex.split(commands[-1][-3])
    assert launch("slurm.sh", "--dry-run", "--", *RUN).startswith("sbatch ")
    assert [path.name for path in tmp_path.iterdir()] == ["stand ins"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tpu.sh create pod --type=v4-8", "zone"),
        ("tpu.sh create pod --zone=z", "needs --type"),
        ("tpu.sh create pod --zone=z --type=v9-8", "--runtime"),
        ("tpu.sh create pod --zone", "needs a value"),
        ("tpu.sh make pod --zone=z", "no command make"),
        ("tpu.sh delete --zone=z", "Name the TPU"),
        ("tpu.sh run pod --zone=z --config=x", "after --"),
        ("tpu.sh install pod --zone=z --data=missing", "no missing"),
        ("tpu.sh resume pod --zone=z --type=v4-8 -- --workdir=local", "gs://"),
        ("tpu.sh run pod --zone=z -- report", "Only train, eval and sweep"),
        ("slurm.sh -- compare a b", "Only train, eval and sweep"),
        ("slurm.sh --nodes=2", "after --"),
        ("slurm.sh --gpus-per-node=many -- --config=x", "a count"),
    ],
)
def test_mistakes_are_named(launch, tmp_path, words, message):
    assert message in launch(*words.split(), status=1)
    assert not (tmp_path / "cloud").exists()


@pytest.mark.parametrize("status", [0, 1, 143])
def test_slurm_requeues_only_a_run_that_a_signal_stopped(launch, tmp_path, status):
    options = "--gpus-per-node", "h100:4", "--nodes=2"
    launch("slurm.sh", *options, "--", *RUN, *AWKWARD, status=status, STATUS=status)
    submitted = set((tmp_path / "submitted").read_text().split())
    assert submitted >= {"--gpus-per-node=h100:4", "--ntasks-per-node=4", "--nodes=2", "--requeue"}
    assert received(tmp_path) == [*RUN, *AWKWARD, "--distributed"]
    assert not (tmp_path / "planted").exists()
    requeued = [path.read_text() for path in tmp_path.glob("controlled")]
    assert requeued == ["requeue 7\n"] * (status == 143)


@pytest.mark.parametrize("saves", ["", "yes"])
def test_slurm_stops_requeueing_a_run_that_gets_nowhere(launch, tmp_path, saves):
    slurm = {"SLURM_RESTART_COUNT": 1, "SLURM_CPUS_PER_TASK": 6}
    said = launch("slurm.sh", "--", *RUN, status=143, STATUS=143, SAVES=saves, **slurm)
    assert (tmp_path / "controlled").exists() == ("longer --time" not in said) == bool(saves)
    assert (tmp_path / "cpus").read_text() == "6\n" and not list(tmp_path.glob(".fsl-jax*"))


def test_the_printed_slurm_job_is_the_submitted_one(launch, tmp_path):
    words = "slurm.sh", "--", *RUN, "a\nEND\nEND_\nb"
    launch(*words)
    printed = launch(words[0], "--dry-run", *words[1:])
    again = ["bash", "-c", f"sbatch() {{ cat; }}; {printed}"]
    assert subprocess.check_output(again, text=True) == (tmp_path / "job").read_text()
