"""Which of a stage's weights are kept."""

from types import SimpleNamespace

import pytest

from fsl_jax.config import loading
from fsl_jax.training.loop import History, Stage
from fsl_jax.workdir import Workdir
from fsl_jax.workdir.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("accuracies", "noise", "kept"),
    [
        ([50, 60, 59.5], 0, 1),
        ([50, 60, 59.5], 1, 2),
        ([50, 60, 58], 1, 1),
        ([60, 59.4, 58.8, 58.2], 1, 1),  # a slow decline does not pass step by step
    ],
)
def test_later_weights_win_unless_they_are_worse_beyond_the_noise(
    tmp_path, accuracies, noise, kept
):
    objective = SimpleNamespace(options=SimpleNamespace(validations=len(accuracies)))
    stage = Stage("train", objective, lambda number: (accuracies[number], noise), None)
    start = Checkpoint(None, None, {"step": 0, "seconds": 0, "best": None, "curve": []})
    history = History(stage, start, None, Workdir(tmp_path))
    for number in range(len(accuracies)):
        history.pending.append({"loss": 1.0})
        history.add_point(number + 1, number)
    assert history.best == kept


def test_only_the_papers_recipes_take_the_best_whatever_the_noise():
    configs = (
        loading.load(f"configs/can.py:fc100,{name}") for name in ("paper", "small", "strong")
    )
    assert [config.validation.prefer_last for config in configs] == [False, True, True]
