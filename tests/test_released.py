"""What a release stored opens whole, resumes, and gives the answers that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import make

from fsl_jax import FewShotClassifier, experiment
from fsl_jax.main import main
from fsl_jax.runtime import precision

FINISHED = [name for name, (_, _, stop) in make.RUNS.items() if not stop]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make.write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """On a CPU where `auto` would now choose bfloat16."""
    monkeypatch.setattr(precision, "bfloat16_is_faster", lambda: True)
    shutil.unpack_archive(Path(make.__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


def answers(stored, name):
    return json.loads((stored / "answers.json").read_text())[name]


def assert_same_rows(rows, expected):
    for row, old in zip(json.loads(json.dumps(rows)), expected, strict=True):
        assert {k: row["protonet"][k] for k in old["protonet"]} == pytest.approx(old["protonet"])
        for field in old.keys() - {"protonet", "flops", "device"}:
            value = old[field]
            assert row[field] == (pytest.approx(value) if isinstance(value, float) else value)


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_gives_its_results_again(name, stored, images):
    expected = answers(stored, name)
    assert make.weights_of(stored / name) == expected["weights"]
    assert_same_rows(experiment.retest(stored / name, {"data.path": str(images)}), expected["rows"])
    assert_same_rows(make.run(name, images, stored / name), expected["rows"])
    assert len(json.loads((stored / name / "results.json").read_text())["results"]) == 2


@pytest.mark.parametrize("name", sorted(make.RUNS.keys() - FINISHED))
def test_a_stopped_run_ends_as_it_would_have(name, stored, images, capsys):
    expected = answers(stored, name)
    assert_same_rows(make.run(name, images, stored / name), expected["rows"])
    out = capsys.readouterr().out
    assert "found step 2 of 4" in out and "began without features.mirror" in out
    weights = make.weights_of(stored / name)
    assert weights.keys() == {key for key in expected["weights"] if "rotation" not in key}
    for key, values in weights.items():
        # Adam scales up the rounding of a gradient that should be zero, to its learning rate.
        tolerance = 3e-3 if key.endswith(("['w1']['bias']", "['fuse']['bn']['mean']")) else 1e-4
        np.testing.assert_allclose(values, expected["weights"][key], 1e-4, tolerance, err_msg=key)


def test_a_finished_run_is_reported_and_compared(stored, images, capsys):
    run = stored / "ssformers"
    assert main(["report", f"--workdir={run}", f"--config.data.path={images}"]) == 0
    assert main(["compare", str(run), str(stored / "feat")]) == 0
    accuracy = f"{answers(stored, 'ssformers')['rows'][0]['accuracy']:.2f}"
    assert accuracy in capsys.readouterr().out
    assert accuracy in (run / "report.html").read_text()


@pytest.mark.parametrize("name", ["dinov2.fsl", "ssformers.fsl"])
def test_a_saved_classifier_gives_its_probabilities_and_still_does_when_saved_again(name, stored):
    for _ in range(2):
        classifier = FewShotClassifier.load(stored / name)
        found = classifier.predict_proba(make.QUERY)
        np.testing.assert_allclose(found, answers(stored, name), atol=1e-4)
        classifier.save(stored / name)
