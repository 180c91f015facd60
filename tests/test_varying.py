"""Tests of many shapes: varying episodes, lists of ways, and several datasets."""

import shutil

import jax
import numpy as np
import pytest
from episodes import clustered
from on_devices import compilations
from PIL import Image

from fsl_jax import heads
from fsl_jax.data import varying
from fsl_jax.data.feed import Feed
from fsl_jax.data.table import class_index
from fsl_jax.evaluation import results, uneven
from fsl_jax.main import main
from fsl_jax.types import Bound, Support
from fsl_jax.workdir import Workdir


@pytest.mark.parametrize("seed", range(3))
def test_episodes_keep_to_meta_datasets_rules(seed):
    counts = np.random.default_rng(seed).integers(2, 300, 30 + 20 * seed)
    labels, seen = np.repeat(np.arange(len(counts)), counts), set()
    for number in range(300):
        support, query = varying.episode(seed, number, class_index(counts))
        classes, rows = labels[query[:, 0]], np.concatenate([*support, *query])
        assert len(set(rows)) == len(rows) and len(set(classes)) == len(classes)
        assert all(
            set(labels[np.append(*own)]) == {n}
            for n, *own in zip(classes, support, query, strict=True)
        )
        assert query.shape[1] == min(10, counts[classes].min() // 2)
        assert min(map(len, support)) >= 1 and sum(map(len, support)) <= 500
        seen.add(len(classes))
    assert (min(seen), max(seen)) == (5, min(50, len(counts)))


@pytest.mark.parametrize(
    ("name", "classes", "episodes", "programs"), [("protonet", 20, 30, 3), ("tim", 6, 4, 2)]
)
def test_padding_changes_no_answer_and_few_programs_serve_all(name, classes, episodes, programs):
    tokens = clustered(0, classes, 12, 0, 1, 6, noise=2.0)[0].reshape(-1, 1, 6)
    index, head = class_index(np.full(classes, 12)), heads.build(name)
    with compilations() as lowered:
        found = uneven.outcome(Bound(head, {}), Feed(tokens, np.inf), index, episodes, 0, False)
    assert len(lowered) <= programs
    score = jax.jit(lambda *x: heads.score(head.bind({}), *x).logits)
    for number in range(4):
        support, query = varying.episode(0, number, index)
        slots = np.array([np.resize(rows, 6) for rows in support])
        mask = np.arange(6) < np.array([[len(rows)] for rows in support])
        guess = np.argmax(score(Support(tokens[slots], mask[..., None]), tokens[query.ravel()]), 1)
        hits = guess.reshape(query.shape) == np.arange(len(query))[:, None]
        assert found.accuracies[number] == pytest.approx(100 * hits.mean())


def test_one_command_tests_several_ways_and_datasets(pretrained, tmp_path, capsys):
    run = shutil.copytree(pretrained, tmp_path / "run")
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)
    ):
        (folder := tmp_path / f"noise/{number % 6}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    words = [
        "eval",
        f"--workdir={run}",
        "--dataset=glyphs",
        f"--dataset=folder:{tmp_path / 'noise'}",
    ]
    assert main([*words, "--config.eval.ways=3,7"]) == 1
    assert "has 6 classes" in capsys.readouterr().err
    assert len(results.read(Workdir(run))) == 1  # and glyphs was not tested first
    assert main([*words, "--config.eval.ways=3,6"]) == 0
    assert "folder noise" in capsys.readouterr().out
    rows = results.read(Workdir(run))[1:]
    assert [(row["dataset"], row["ways"]) for row in rows] == [
        (d, n) for d in ("glyphs", "folder") for n in (3, 6)
    ]

    assert (
        main(["eval", f"--workdir={run}", "--config.eval.varying", "--config.eval.episodes=2"]) == 0
    )
    assert main(["compare", str(run)]) == 0
    assert capsys.readouterr().out.count("varying ways and shots") == 2
