"""Whose a directory is, and runs under gs://, on a stand-in file system in memory."""

import json
import shutil
import struct
import threading

import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from helpers import contents, train_args
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from fsl_jax.config import loading
from fsl_jax.errors import UserError
from fsl_jax.evaluation import results
from fsl_jax.main import main
from fsl_jax.workdir import Workdir, locks
from fsl_jax.workdir.checkpoint import Checkpoints

URL = "gs://bucket/run"


@pytest.fixture
def run(finished_run, tmp_path, capsys):
    original = finished_run("can")
    capsys.readouterr()
    return shutil.copytree(original, tmp_path / "run")


def refused(directory, capsys, overrides=None):
    """The message with which training in `directory` is refused, having changed nothing."""
    before = contents(directory)
    assert main(train_args("can", directory, overrides)) == 1
    assert contents(directory) == before
    return capsys.readouterr().err


def test_another_run_is_refused(run, capsys):
    assert "different run: seed is 0 there and 1 here" in refused(run, capsys, {"seed": 1})
    assert "train.steps is 4 there and 5 here" in refused(run, capsys, {"train.steps": 5})


def test_other_images_are_refused_and_free_options_are_not(run):
    workdir = Workdir(run)
    stored = workdir.description()
    config = loading.from_stored(stored["config"])
    loading.override(config, {"checkpoint_every": 7, "eval.episodes": 3, "backbone.remat": True})
    workdir.check(config, stored["fingerprint"])
    with pytest.raises(UserError, match="images were others"):
        workdir.check(config, "0" * 16)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("thesis.tex", "", "is not a run's directory, and holds thesis.tex"),
        ("config.json", '{"format": 1, "theme": "dark"}', "not written by fsl_jax"),
        ("config.json", "[1, 2", "damaged"),
        ("config.json", '{"format": 99}', "Upgrade fsl_jax"),
    ],
)
def test_foreign_files_are_refused(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert message in refused(tmp_path, capsys)


def test_a_file_and_an_unknown_store_are_refused(tmp_path, capsys):
    (tmp_path / "file").write_text("kept")
    for path, message in [(tmp_path / "file", "is a file"), ("ftp://127.0.0.1/run", "under gs://")]:
        assert main(train_args("can", path)) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "kept"


def test_a_second_run_in_the_directory_is_refused(run, capsys):
    with Workdir(run).lock():
        assert "Another process is working in" in refused(run, capsys)
    with Workdir(run).lock():
        pass


def test_an_unfinished_run_cannot_be_tested(run, capsys):
    shutil.rmtree(run / "checkpoints/train")
    assert main(["eval", f"--workdir={run}"]) == 1
    assert "has not finished" in capsys.readouterr().err
    assert not (run / "checkpoints/train").exists()


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """gs:// leads to memory. Orbax has a client of its own, so checkpoints go to `tmp_path`."""

    class Bucket(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = "gs", False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

    def checkpoints(workdir, stage, read_only=False):
        return Checkpoints(epath.Path(tmp_path, stage), read_only)

    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda name: Bucket())
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda url: (Bucket(), url))
    monkeypatch.setattr(Workdir, "checkpoints", checkpoints)
    monkeypatch.setattr("fsl_jax.workdir.directory.find_spec", lambda name: True)
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.01)
    return Bucket()


def events(content):
    while content:
        size, size_check = struct.unpack_from("<QI", content)
        event, (event_check,) = (
            content[12 : 12 + size],
            struct.unpack_from("<I", content, 12 + size),
        )
        assert (size_check, event_check) == (masked_crc32c(content[:8]), masked_crc32c(event))
        yield Event.FromString(event)
        content = content[16 + size :]


def test_a_run_in_a_bucket(bucket, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(train_args("can", URL)) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"run", "pretrain", "train"}
    assert json.loads(bucket.cat(f"{URL}/results.json")) == Workdir(run).read_json("results.json")
    assert results.accuracies(Workdir(URL), results.read(Workdir(URL))[0]).shape == (20,)
    assert not bucket.exists(f"{URL}/.lock")

    (point,) = Workdir(URL).trained().about["curve"]
    (uploaded,) = bucket.cat(f"{URL}/tensorboard/train/events.out.tfevents.*").values()
    (local,) = contents(run / "tensorboard/train").values()
    for version, start, scalars in map(events, (uploaded, local)):
        assert (version.file_version, start.step, scalars.step) == ("brain.Event:2", 1, 4)
        logged = {value.tag: value.simple_value for value in scalars.summary.value}
        assert logged == pytest.approx({f"train/{k}": v for k, v in point.items() if k != "step"})


def test_a_folder_made_in_a_buckets_console_is_empty(bucket, monkeypatch):
    bucket.mkdir(URL)
    monkeypatch.setattr(type(bucket), "listdir", lambda *_, **__: ["bucket/run/"])
    assert Workdir(URL).owner() is None


def test_a_living_lease_is_refused_and_a_dead_one_taken(bucket, monkeypatch):
    def until_renewed(seconds):  # however slow the machine is
        seen = bucket.cat(f"{URL}/.lock")
        for _ in range(6000):
            if bucket.cat(f"{URL}/.lock") == seen:
                threading.Event().wait(seconds)

    with Workdir(URL).lock(), monkeypatch.context() as patch:
        patch.setattr(locks.time, "sleep", until_renewed)
        with pytest.raises(UserError, match="Another process"), Workdir(URL).lock():
            pass
        left_by_a_kill = bucket.cat(f"{URL}/.lock")
    bucket.pipe(f"{URL}/.lock", left_by_a_kill)
    with Workdir(URL).lock():
        assert bucket.cat(f"{URL}/.lock") != left_by_a_kill


def test_a_job_that_lost_its_lease_writes_no_more(bucket):
    workdir = Workdir(URL)
    with pytest.raises(UserError, match="Another process"), workdir.lock():
        for _ in range(6000):  # until the next renewal notices
            bucket.pipe(f"{URL}/.lock", b"another job's")
            workdir.write("results.json", b"")
            threading.Event().wait(0.01)
    assert bucket.cat(f"{URL}/.lock") == b"another job's"
