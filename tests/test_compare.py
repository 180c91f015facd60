import csv

import numpy as np
import pytest
from helpers import run_program

from fsl_jax.evaluation import compare, formats, published, results, seeds
from fsl_jax.evaluation.intervals import Outcome
from fsl_jax.main import main
from fsl_jax.workdir import Workdir

ROW = {
    "method": "protonet",
    "dataset": "cifar_fs",
    "fingerprint": "0123456789abcdef",
    "split": "test",
    "ways": 5,
    "shots": 1,
    "queries": 15,
    "episodes": 400,
    "seed": 0,
    "images_per_class": 0,
    "unlabeled": 0,
    "distractors": 0,
    "labeled_fraction": 1.0,
    "dirichlet": 0.0,
    "corruption": "",
    "precision": "float32",
    "transductive": None,
    "head": {"name": "protonet", "scale": 1.0},
    "features": {"kind": "vector"},
    "parameters": 1234,
    "flops": 2_500_000_000,
}
DESCRIPTION = {"config": {"head": {"name": "protonet"}}, "fingerprint": ROW["fingerprint"]}
EPISODES = np.random.default_rng(0).uniform(20, 80, 400)


def store(path, accuracies=EPISODES, influence=0.0, config=None, **changes):
    workdir = Workdir(path)
    workdir.write_json(
        "config.json", DESCRIPTION | {"config": DESCRIPTION["config"] | (config or {})}
    )
    row = ROW | {"accuracy": accuracies.mean(), "ci95": 1.7, "ci95_images": 2.5} | changes
    results.add(workdir, [row], [Outcome(accuracies, np.full((2, 100), influence))])
    return str(path)


def markdown(entries):
    return formats.markdown(compare.tables(entries))


def lines(text):
    return [
        [c.strip() for c in line[1:-1].split(" | ")] for line in text.splitlines() if " | " in line
    ]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_interval_is_that_of_the_paired_difference(capsys):
    gain = np.tile([0.0, 4.0], 200)  # its deviation is 2, and the accuracies' is 17
    assert main(["compare", store("a"), store("b", EPISODES + gain, 0.1), "--costs"]) == 0
    header, first, second = lines(capsys.readouterr().out)
    assert header == ["", "1-shot", "1-shot difference", "parameters", "GFLOPs"]
    assert first[2] == ""
    assert second[2:] == [f"+2.00 +- {np.hypot(1.96 * 2 / 20, 2.06):.2f} (0.20)", "1,234", "2.500"]


@pytest.mark.parametrize("field", compare.TABLE_FIELDS)
def test_results_on_other_episodes_are_never_subtracted(field):
    other = {"fingerprint": "fedcba9876543210", "split": "val", "labeled_fraction": 0.4}
    text = markdown(compare.of_runs([store("a"), store("b", **{field: other.get(field, 7)})]))
    assert "1-shot difference" not in text
    first, second = (line for line in text.splitlines() if line.startswith("cifar_fs"))
    assert first != second  # a reader can see why


def test_shots_are_columns_and_pair_only_with_their_own():
    store("a")
    store("a", EPISODES + 10, shots=5)
    store("b", EPISODES + 13, shots=5)
    header, _, second = lines(markdown(compare.of_runs(["a", "b"])))
    assert dict(zip(header, second, strict=True)) == {
        "": "b: protonet",
        "1-shot": "",
        "5-shot": f"{EPISODES.mean() + 13:.2f} +- 2.50 (1.70)",
        "5-shot difference": "+3.00 +- 0.00 (0.00)",
    }


def test_everything_tested_on_one_run_has_a_line_of_its_own():
    store("a")
    store("a", head={"name": "protonet", "scale": 2.0})
    store("a", method="tim", head={"name": "tim"}, transductive="tim")
    store("a", transductive="self_training", corruption="blur")
    assert [line[0] for line in lines(markdown(compare.of_runs(["a"])))[1:]] == [
        "a: protonet, head.scale=1.0",
        "a: protonet, head.scale=2.0",
        "a: tim, transductive",
        "a: protonet, head.scale=1.0, blur, self_training",
    ]


def test_seeds_of_one_experiment_share_a_line(capsys):
    def trained(name, seed, source, gain, **config):
        config |= {"seed": seed, "backbone": {"from_run": source}}
        origin = seeds.experiment_of(Workdir(source).read_description())
        store(name, EPISODES + gain, config=config)
        about = Workdir(name).read_description() | {"origin_experiment": origin}
        Workdir(name).write_json("config.json", about)
        return name

    pre = [store(f"pre{seed}", config={"seed": seed}) for seed in range(3)]
    runs = [trained(f"own{seed}", seed, pre[seed], gain) for seed, gain in enumerate((1, 2, 6))]
    runs.append(trained("other_backbone", 3, store("longer", config={"precision": "float32"}), 0))
    runs += [trained("other_option", 3, pre[0], 0, recipe="fast"), trained("copy", 0, pre[0], 0)]
    assert main(["compare", *pre, *runs, "--format=csv"]) == 0
    _, own, *alone = csv.DictReader(capsys.readouterr().out.splitlines())
    assert (own["label"], own["seeds"], float(own["difference"])) == ("own*: protonet", "3", 3)
    assert float(own["sd"]) == pytest.approx(7**0.5, abs=1e-3)
    assert [(line["seeds"], line["sd"]) for line in alone] == 3 * [("1", "")]


def test_a_method_with_only_a_published_figure_is_marked():
    (table,) = compare.tables(compare.of_runs([store("a")]), ["MABAS", "GLoFA"])
    assert lines(formats.markdown([table]))[2:] == [
        ["MABAS (published figure only)", "", "73.51 (ResNet-12)"]
    ]


def test_a_name_stays_text_in_csv_and_latex():
    tables = compare.tables(compare.of_runs([store(r"=a_b&50%\input{x}")]))
    assert formats.as_csv(tables).splitlines()[1].startswith("'=a_b&")
    assert r"=a\_b\&50\%\textbackslash{}input\{x\}: protonet & $" in formats.latex(tables)


def test_a_name_stays_text_in_markdown():
    _, line = lines(markdown(compare.of_runs([store("_a | <b>*$x$")])))
    assert line[0] == r"\_a \| \<b>\*\$x\$: protonet"


def test_notes_are_listed_once_and_no_device_is_opened():
    runs = store("a", notes=["Of both."]), store("b", notes=["Of both.", "Of one."])
    done = run_program(["compare", *runs], variables={"JAX_PLATFORMS": "none at all"})
    assert done.stdout.endswith("- Of both.\n- b: protonet: Of one.\n"), done.stderr


def test_a_run_without_results_is_named(capsys):
    Workdir("empty").write_json("config.json", DESCRIPTION)
    assert main(["compare", store("a"), "empty"]) == 1
    assert "empty has no results yet" in capsys.readouterr().err
    assert main(["compare", "missing"]) == 1
    assert "holds no run" in capsys.readouterr().err


def test_a_published_figure_has_the_same_backbone_if_it_can():
    assert published.find("cifar_fs", "ProtoNet", "conv4").backbone == "Conv-64F"
    assert published.find("cifar_fs", "ProtoNet", "resnet12").backbone == "ResNet-12"
    assert published.find("cifar_fs", "SSFormers", "conv4").backbone == "ResNet-12"
    assert published.find("cifar_fs", "CAN, mean kernel", "resnet12") is None
