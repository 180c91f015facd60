import shutil

import jax
import numpy as np
import pytest
from helpers import TINY, flags
from jax.flatten_util import ravel_pytree

from fsl_jax import experiment
from fsl_jax.config import checks
from fsl_jax.data import sampling
from fsl_jax.data.table import class_index
from fsl_jax.evaluation import published, results
from fsl_jax.main import main
from fsl_jax.model import building
from fsl_jax.sweeps import jobs as sweep_jobs
from fsl_jax.sweeps import planning
from fsl_jax.sweeps.tables import SWEEPS
from fsl_jax.workdir import Workdir

QUICK = TINY | {"pretrain.validations": 0, "train.validations": 0, "eval.images_per_class": 16}


def plan(name, root, rows="", overrides=None, dataset="", recipe=""):
    return planning.plan(planning.select(name, rows), str(root), dataset, recipe, overrides or {})


def sweep(name, root, *words, **overrides):
    """The exit status of a tiny sweep on the built-in data."""
    where = [f"--workdir={root}", "--dataset=glyphs", "--recipe=small"]
    return main(["sweep", name, *where, *flags(QUICK | overrides), *words])


def run_rows(name, root, rows="*", **overrides):
    """Row name -> its result, and its accuracy in each episode."""
    assert sweep(name, root, f"--rows={rows}", **overrides) == 0
    found = {}
    for row, job in plan(name, root, rows, QUICK | overrides, "glyphs", "small"):
        (result,) = sweep_jobs.finished_rows(job)
        found[row.name] = result, results.accuracies(job.workdir, result)
    return found


def all_differ(found):
    return len({accuracies.tobytes() for _, accuracies in found.values()}) == len(found)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Shared, so that these tests pre-train once."""
    return tmp_path_factory.mktemp("sweep")


@pytest.mark.parametrize("name", SWEEPS)
def test_every_row_is_a_model_of_its_own(name, tmp_path):
    steps = plan(name, tmp_path)
    assert [*dict.fromkeys(row.name for row, _ in steps)] == [row.name for row in SWEEPS[name].rows]
    assert len({job.config.eval.episodes for _, job in steps}) == 1
    for row, job in steps:
        building.build(checks.settings(job.config), 64)
        if name not in ("methods", "ssformers-figure3"):  # a figure gives no numbers
            assert any(
                published.find(each, row.label, "") for each in (job.config.data.name, "fc100")
            ), row
    assert not list(tmp_path.iterdir())


def test_runs_of_one_name_are_the_same_in_every_sweep(tmp_path):
    configs = {}
    for name in SWEEPS:
        for _, last in plan(name, tmp_path, dataset="cifar_fs", recipe="small"):
            for job in (job for job in last.chain() if not job.retest):
                assert configs.setdefault(str(job.workdir), job.config) == job.config


def test_a_paper_recipe_trains_once_for_each_shot_from_one_pretraining(tmp_path):
    jobs = [job for _, job in plan("ssformers-table3", tmp_path)]
    assert [job.config.train.shots for job in jobs] == [1, 5] * 4
    assert all(job.config.eval.shots == (job.config.train.shots,) for job in jobs)
    assert not any(job.config.pretrain.steps for job in jobs)
    assert {job.config.backbone.from_run for job in jobs} == {str(jobs[0].after.workdir)}
    assert jobs[0].after.config.pretrain.steps


def test_semi_supervised_rows_pretrain_on_their_labelled_share(tmp_path):
    for _, job in plan("ssformers-figure3", tmp_path, recipe="small"):
        assert next(job.chain()).config.data.labeled_fraction == 0.4


def test_an_option_can_be_given_to_some_rows(tmp_path):
    overrides = {"train.steps": "7", "can*:train.steps": "9", "tim:eval.seed": "3"}
    configs = {row.name: job.config for row, job in plan("methods", tmp_path, "", overrides)}
    steps = {name: configs[name].train.steps for name in ("pretrain", "feat", "can", "can-mean")}
    assert steps == {"pretrain": 0, "feat": 7, "can": 9, "can-mean": 9}
    assert [name for name, config in configs.items() if config.eval.seed] == ["tim"]


def test_unlabelled_images_leave_the_support_and_queries_as_they_were():
    """This is what lets a table pair rows with and without them."""
    index, key = class_index(np.full(20, 50), 0.4), jax.random.PRNGKey(0)
    tasks = sampling.Task(5, 1, 3), sampling.Task(5, 1, 3, unlabeled=4, distractors=5)
    plain, semi = (next(sampling.episodes(key, index, task, 100)) for task in tasks)
    np.testing.assert_array_equal(semi.rows[:, : tasks[0].images], plain.rows)


@pytest.mark.slow
def test_ssformers_ablations_and_corruptions(root):
    # Heads that have hardly trained may agree on every query, but their gradients differ.
    runs = [Workdir(root / "glyphs-small" / name) for name in run_rows("ssformers-table3", root)]
    encoders = [ravel_pytree(run.trained().weights["encoder"]["params"])[0] for run in runs]
    assert len(np.unique(encoders, axis=0)) == 4
    corrupted = run_rows("ssformers-table6", root, "ssformers*")
    assert [row["corruption"] for row, _ in corrupted.values()] == ["", "blur", "pepper", "jitter"]
    assert all_differ(corrupted)


@pytest.mark.slow
def test_can_ablations(root, capsys):
    found = run_rows("can-table2", root, "can-protonet-*,can-mean,can-learned,can,can-t")
    assert "GFLOPs" in capsys.readouterr().out
    count = {name: row["parameters"] for name, (row, _) in found.items()}
    assert count["can-protonet-global"] == count["can-mean"] < count["can-learned"] < count["can"]
    assert all_differ({name: found[name] for name in ("can-protonet-global", "can", "can-t")})
    # Only the global loss moves the global classifier.
    start, alone, joint = (
        Workdir(root / "glyphs-small" / name).trained().weights["classifier"]["params"]["kernel"]
        for name in ("pretrain", "can-protonet-metric", "can-protonet-global")
    )
    np.testing.assert_array_equal(alone, start)
    assert not np.allclose(joint, start)


@pytest.mark.slow
def test_semi_supervised_training_and_testing(root, capsys):
    rows = "protonet-semi,protonet-semi-off,ssformers-semi-distractors"
    found = run_rows("ssformers-figure3", root, rows, **{"train.unlabeled": 2, "eval.unlabeled": 4})
    tasks = [(r["labeled_fraction"], r["unlabeled"], r["distractors"]) for r, _ in found.values()]
    assert tasks == [(0.4, 0, 0), (0.4, 4, 0), (0.4, 4, 5)]
    assert all_differ(found)
    assert capsys.readouterr().out.count("1-shot difference") == 1  # one table pairs all three
    assert (root / "glyphs-small/figures/ssformers-figure3.pdf").read_bytes().startswith(b"%PDF")


def test_a_sweep_takes_a_given_backbone_and_skips_what_is_done(
    finished_run, tmp_path, monkeypatch, capsys
):
    source = finished_run("can")
    before = results.read(Workdir(source))
    options = {"backbone.from_run": source, "eval.queries": 2}
    rows = "pretrain,dn4,pretrain-dirichlet"
    found = run_rows("methods", tmp_path, rows, **options)
    assert [row["features"]["kind"] for row, _ in found.values()] == ["vector", "map", "vector"]
    assert all_differ(found)
    shared = tmp_path / "glyphs-small" / "pretrain"
    own, given = (Workdir(path).trained().weights["encoder"] for path in (shared, source))
    jax.tree.map(np.testing.assert_array_equal, own, given)
    assert results.read(Workdir(source)) == before

    first = capsys.readouterr().out
    with monkeypatch.context() as patch:
        patch.delattr(experiment, "run")
        patch.delattr(experiment, "retest")
        run_rows("methods", tmp_path, rows, **options)
    assert first.endswith(capsys.readouterr().out)

    assert sweep("methods", tmp_path, "--rows=dn4", **options, **{"eval.seed": 1}) == 0
    assert "2 of 2: dn4" in capsys.readouterr().out
    assert sweep("methods", tmp_path, "--rows=dn4", **options, seed=1) == 1
    assert "holds a different run" in capsys.readouterr().err
    shutil.rmtree(shared)
    assert sweep("methods", tmp_path, f"--rows={rows}", "--dry-run", **options) == 0
    assert "done" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--rows=ssformer"], "Did you mean ssformers?"),
        (["--skip=*"], "no row to run"),
        (["--config.cna:seed=1"], "No row matches 'cna'"),
        (["--config.train.step=1"], "Did you mean train.steps?"),
        (["--config.data.name=cub"], "--dataset"),
        (["--config.pretrain.steps=0"], "needs a pre-trained backbone"),
        (["--config.eval.queries=4"], "Row pretrain-dirichlet: Episodes of"),
    ],
)
def test_a_mistake_is_named_before_any_training(words, cause, tmp_path, capsys):
    assert sweep("methods", tmp_path, *words) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
