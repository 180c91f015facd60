import html.parser
import shutil
import types

import numpy as np
import pytest
from helpers import train_args
from PIL import Image

from fsl_jax.evaluation import results
from fsl_jax.main import main
from fsl_jax.report import analysis, attention, charts, lettering, run_report
from fsl_jax.workdir import Workdir

pytestmark = pytest.mark.filterwarnings("error:Glyph .* missing")

ALWAYS = {"results", "tsne", "per_class", "confusion", "mistakes"}
NAMES = ["<img src=x onerror=alert(1)>", "$\\frac$ & 5$", '_"it\'s"', "猫", "قطة", "{{ 7*7 }}"]


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def values(self, attribute):
        return {attributes[attribute] for _, attributes in self.tags if attribute in attributes}


def report(run):
    """The page, once it is known to need nothing beside itself, and the figures' names."""
    assert main(["report", f"--workdir={run}"]) == 0
    page = Page(run / "report.html")
    assert all(source.startswith("data:image/png") for source in page.values("src"))
    assert page.values("href") <= {f"#{name}" for name in page.values("id")}
    figures = list((run / "figures").iterdir())
    assert all(np.ptp(np.asarray(Image.open(path).convert("L"))) > 100 for path in figures)
    return page, {path.stem for path in figures}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Noise, with 160 test classes, some of them awkwardly named."""
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for split, count in {"train": 5, "val": 5, "test": 160 - len(NAMES)}.items():
        for name in [f"{split} {n}" for n in range(count)] + NAMES * (split == "test"):
            (root / split / name).mkdir(parents=True)
            for n, image in enumerate(rng.integers(0, 256, (4, 8, 8, 3), np.uint8)):
                Image.fromarray(image).save(root / split / name / f"{n}.png")
    return root


@pytest.mark.parametrize(
    ("method", "own"), [("ssformers", {"patches"}), ("can", {"attention", "activation"})]
)
def test_a_report_has_every_figure_and_the_runs_result(method, own, finished_run, tmp_path):
    run = shutil.copytree(finished_run(method), tmp_path / "run")
    page, figures = report(run)
    assert figures == ALWAYS | own | {"curves", "beside_protonet"}
    assert figures - {"mistakes"} <= page.values("id")
    # The run's test is small enough for the report to replay all of it.
    (row,) = results.read(Workdir(run))
    assert f"Their accuracy is {row['accuracy']:.2f}%" in "".join(page.text)


def test_class_names_stay_text(folder, tmp_path):
    options = {"pretrain.steps": 0, "train.steps": 0, "eval.episodes": 300}
    options |= {"data.path": folder, "data.image_size": 8}
    assert main(train_args("protonet:folder", tmp_path, options)) == 0
    page, figures = report(tmp_path)
    assert figures == ALWAYS
    assert set(NAMES) <= set(page.text)
    assert not page.values("onerror")


def test_a_run_is_tested_and_reported_on_another_dataset(folder, finished_run, tmp_path):
    run = shutil.copytree(finished_run("can"), tmp_path / "run")
    other = ["--config.data.name=folder", f"--config.data.path={folder}"]
    assert main(["eval", f"--workdir={run}", *other, "--config.data.image_size=8"]) == 0
    rows = results.read(Workdir(run))
    assert [row["dataset"] for row in rows] == ["glyphs", "folder"]
    assert len(run_report._by_episodes(rows)) == 2
    own, _ = run_report._beside_published(rows, "glyphs")
    assert own.accuracy == {1: rows[0]["accuracy"]}


def test_names_are_drawn_as_they_are_written():
    errors = analysis.tally(np.arange(6), np.arange(6), np.array([1, 0, 2, 3, 4, 5]))
    with lettering.figure_style(NAMES):
        figure = charts.confusion(errors, NAMES)
        figure.draw_without_rendering()  # as a formula, the second name would raise
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][:3] == NAMES[:3]
    assert lettering.lettered("猫") in ("猫", "\\u732b")  # with and without a font for it
    assert lettering.lettered("a\nb") == "a\\u000ab"
    assert lettering.lettered("a" * 50 + "z", 10) == "aaaa…aaaaz"


def test_mistakes_are_counted_and_ranked():
    labels = np.array([0, 0, 1, 1, 2, 2])
    errors = analysis.tally(labels, np.array([0, 0, 0, 0, 2, 3]), np.array([1, 2, 4, 5, 0, 2]))
    np.testing.assert_array_equal(errors.confusion, [[1, 1, 2], [1, 1, 0], [0, 0, 0]])
    assert errors.mistakes == [(0, 3, 4, 4), (2, 1, 1, 0)]
    assert errors.ranked_classes().tolist() == [0, 1]
    assert errors.ranked_pairs() == [(0, 2), (1, 0), (0, 1)]


@pytest.mark.parametrize(("position", "where"), [(1, (0, 2)), (6, (0, 2)), (10, (2, 0))])
def test_attention_is_drawn_where_its_token_lies(position, where):
    """Of a 2 x 2 and then a 3 x 3 grid, 1 is the top right, 6 too, and 10 the bottom left."""
    encoder = types.SimpleNamespace(kind="pyramid", grids=(2, 3))
    grey, chosen = np.full((32, 32, 3), 200, np.uint8), np.arange(13) == position
    for extras in ({"kept": chosen}, {"query_attention": np.stack([~chosen, chosen]) * 1.0}):
        picture = attention.overlay(grey, extras, encoder, label=1).convert("L")
        thirds = np.asarray(picture.resize((3, 3), Image.Resampling.BOX))
        assert np.unravel_index(thirds.argmax(), (3, 3)) == where
    assert attention.overlay(grey, {}, encoder, 0) is None


def test_a_report_refuses_options_that_training_fixed(finished_run, capsys):
    assert main(["report", f"--workdir={finished_run('can')}", "--config.backbone.pools=2"]) == 1
    assert "backbone.pools was fixed by training" in capsys.readouterr().err
