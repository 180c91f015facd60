import contextlib
import random
import shutil
import threading
import time

import chex
import numpy as np
import pytest
from etils import epath
from helpers import contents, no_room_past

from fsl_jax.errors import UserError
from fsl_jax.workdir.checkpoint import Checkpoint, Checkpoints

# After a failed read or write, Orbax's other ones report to an event loop that it has closed.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def checkpoint(step):
    kernel = np.random.default_rng(step).normal(size=(100, 100)).astype(np.float32)
    latest = (np.int32(step), {"kernel": kernel}, None)
    best = {"encoder": {"params": {"kernel": -kernel}}, "head": {}}
    return Checkpoint(latest, best, {"step": step, "classes": ["é", "猫"]})


LIKE = checkpoint(0).latest


def assert_is(restored, step):
    chex.assert_trees_all_equal(restored[:2], checkpoint(step)[:2], strict=False)
    assert restored.about == checkpoint(step).about


def restore(folder, like=LIKE, read_only=False):
    with Checkpoints(epath.Path(folder), read_only) as checkpoints:
        return checkpoints.restore(like)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("fsl_jax.workdir.checkpoint.PAUSES", (0, 0, 0))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints") / "stage"
    with Checkpoints(epath.Path(folder)) as checkpoints:
        assert checkpoints.restore(LIKE) is None
        for step in (8, 9, 10):
            checkpoints.save(step, checkpoint(step))
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoints/stage")


def test_the_two_newest_are_kept(folder):
    assert {path.name for path in folder.iterdir()} == {"9", "10"}
    assert_is(restore(folder), 10)
    assert restore(folder, like=None).latest is None


def flip_a_bit(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


@pytest.mark.parametrize("damage", ["flipped bit", "cut short", "deleted"])
def test_damage_to_any_file_never_gives_wrong_values(folder, damage, capsys):
    rng, steps = random.Random(0), []
    for path, content in sorted(contents(folder / "10").items()):
        if "commit_success" in path.name:
            continue  # Orbax's mark of a complete save, without which there is no checkpoint
        if damage == "deleted":
            path.unlink()
        else:
            half = content[: len(content) // 2]
            path.write_bytes(half if damage == "cut short" else flip_a_bit(content, rng))
        restored = restore(folder, read_only=True)
        steps.append(restored.about["step"])
        assert_is(restored, steps[-1])  # damage to what is never read does no harm
        assert ("is damaged" in capsys.readouterr().out) == (steps[-1] == 9)
        path.write_bytes(content)
    assert steps.count(9) >= 3  # each of its parts


def test_training_replaces_a_damaged_checkpoint(folder, capsys):
    about = folder / "10/about/metadata"
    about.write_text(about.read_text().replace('"step": 10', '"step": 11'))
    with Checkpoints(epath.Path(folder)) as checkpoints:
        assert_is(checkpoints.restore(LIKE), 9)
        checkpoints.save(10, checkpoint(10))
    assert "10 is damaged. Falling back to step 9." in capsys.readouterr().out
    assert_is(restore(folder), 10)
    (aside,) = folder.parents[1].glob("damaged/stage-10-*")
    assert '"step": 11' in (aside / "about/metadata").read_text()


@pytest.mark.parametrize(
    "error",
    [OSError(5, "Input/output error"), TimeoutError(), ValueError("PERMISSION_DENIED: a file")],
)
def test_a_read_error_is_tried_again_and_never_taken_for_damage(folder, error, monkeypatch):
    before, verified, failures = contents(folder), Checkpoints._verified, [error] * 2

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return verified(*arguments)

    monkeypatch.setattr(Checkpoints, "_verified", failing)
    assert_is(restore(folder), 10)
    failures += [error] * 4
    with pytest.raises(UserError, match=r"10 cannot be read.*Nothing has been changed"):
        restore(folder)
    assert contents(folder) == before


def test_with_none_sound_nothing_is_deleted(folder):
    for step in ("9", "10"):
        (folder / step / "about/metadata").write_text("")
    before = contents(folder)
    with pytest.raises(UserError, match=r"No checkpoint .* can be read"):
        restore(folder)
    assert contents(folder) == before


def test_a_state_of_another_shape_is_not_taken_for_damage(folder):
    before = contents(folder)
    with pytest.raises(UserError, match="do not fit"):
        restore(folder, like=(np.int32(0), {"kernel": np.zeros(3)}))
    assert contents(folder) == before


def test_a_failed_saves_late_writers_do_not_reach_the_next_save(folder):
    """Orbax leaves them running. This one goes on for as long as the next save takes."""
    with (
        pytest.raises(UserError),
        no_room_past(20_000),
        Checkpoints(epath.Path(folder)) as checkpoints,
    ):
        checkpoints.save(11, checkpoint(11))
    (unfinished,) = folder.glob("11*")
    stop = threading.Event()

    def write_late():
        while not stop.wait(0.001):
            with contextlib.suppress(OSError):
                (late := unfinished / "latest.orbax-checkpoint-tmp").mkdir(
                    parents=True, exist_ok=True
                )
                (late / f"late-{time.monotonic()}").touch()

    (writer := threading.Thread(target=write_late)).start()
    try:
        with Checkpoints(epath.Path(folder)) as checkpoints:
            checkpoints.save(11, checkpoint(11))
    finally:
        stop.set()
        writer.join()
    assert not list((folder / "11").rglob("late-*"))
    assert_is(restore(folder), 11)
    with Checkpoints(epath.Path(folder)) as checkpoints:
        checkpoints.save(12, checkpoint(12))
    assert {path.name for path in folder.iterdir()} == {"11", "12"}


@pytest.mark.parametrize("room", [10, 20_000])  # not even for the metadata, or not for the arrays
def test_a_full_disk_leaves_the_earlier_checkpoints(folder, room, capsys, caplog):
    before = contents(folder)
    with (
        pytest.raises(UserError, match=r"Cannot write \S+11: File too large\. Earlier"),
        no_room_past(room),
        Checkpoints(epath.Path(folder)) as checkpoints,
    ):
        checkpoints.save(11, checkpoint(11))
    assert contents(folder).items() >= before.items()
    assert "Traceback" not in caplog.text
    with Checkpoints(epath.Path(folder)) as checkpoints:
        assert_is(checkpoints.restore(LIKE), 10)
        checkpoints.save(11, checkpoint(11))
    assert {path.name for path in folder.iterdir()} == {"10", "11"}
    assert "damaged" not in capsys.readouterr().out
