"""`predict --save` keeps every example, and a saved classifier grows."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from albums import SMALL, photo, write_classes, write_siglip
from PIL import Image
from predicting import NAMES, labels, predict, table

from fsl_jax import FewShotClassifier
from fsl_jax.classifier import storage
from fsl_jax.main import main

pytestmark = pytest.mark.usefixtures("among_photos")


def test_saving_does_not_drop_all_of_a_saved_classifiers_examples(capsys):
    assert predict("--save=birds.fsl") == predict("--save=birds.fsl") == 0
    before = Path("birds.fsl").read_bytes()
    assert predict("--support=photos", "--save=birds.fsl") == 1
    assert "give --model=birds.fsl too" in capsys.readouterr().err
    assert Path("birds.fsl").read_bytes() == before
    assert main(["predict", "--model=brids.fsl", "--query=photos"]) == 1
    assert re.search(r"no saved classifier \S+brids.fsl", capsys.readouterr().err)


def test_saving_again_drops_what_was_removed_but_no_class_that_was_added(capsys):
    assert predict("--save=birds.fsl") == 0
    Path("examples/cat/0.png").unlink()
    assert predict("--save=birds.fsl") == 0
    assert len(storage.load("birds.fsl").examples.labels) == 8

    def add(number):
        write_classes(Path(f"more{number}"), [f"emu{number}"], 1, first=50 + number)
        return main(["predict", "--model=birds.fsl", f"--support=more{number}", "--save=birds.fsl"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(add, range(2))) == [0, 0]
    assert predict("--save=birds.fsl") == 1
    assert "of emu0, emu1, which would be lost" in capsys.readouterr().err
    assert len(storage.load("birds.fsl").examples.classes) == 5


def test_a_moved_example_has_its_new_label_and_others_can_be_forgotten():
    again = ["predict", "--model=a.fsl", "--save=a.fsl"]
    assert predict("--save=a.fsl") == 0
    Path("examples/cat/0.png").rename("examples/dog/moved.png")
    assert main([*again, "--support=examples", "--query=examples/dog/moved.png"]) == 0
    assert (table()[0]["label"], len(labels("a.fsl"))) == ("dog", 9)
    Path("examples/cat/1.png").unlink()
    assert main([*again, "--forget", "owl", "examples/cat/1.png", "examples/dog/moved.png"]) == 0
    assert sorted(labels("a.fsl").values()) == ["cat", "dog", "dog", "dog"]


def test_a_table_corrects_numbers_and_its_labels_are_not_saved_over(capsys):
    paths = sorted(Path("examples").glob("*/*"))
    FewShotClassifier("weights", options=SMALL).fit(paths, [0] * 3 + [1] * 6).save("a.fsl")
    Path("fix.csv").write_text("path,label\nexamples\\cat\\0.png,1\nexamples\\cat\\1.png,unknown\n")
    assert main(["predict", "--model=a.fsl", "--support=fix.csv", "--save=a.fsl"]) == 0
    assert sum(labels("a.fsl").values()) == 7
    assert predict("--save=a.fsl") == 1
    assert "which would become cat" in capsys.readouterr().err
    grown = FewShotClassifier("weights", options=SMALL).fit("examples").partial_fit("photos")
    assert grown.partial_fit("fix.csv").classes_.tolist() == ["1", *NAMES]


def test_names_alone_classify_and_can_be_saved():
    write_siglip(Path("siglip"))
    args = ["predict", "--query=photos", "--top-k=2", "--gallery=g.html"]
    assert main([*args, "--model=siglip", '--classes=cat, "dog, big"', "--save=a.fsl"]) == 0
    first = table()
    assert {first[0]["label"], first[0]["label_2"]} == {"cat", "dog, big"}
    assert len({row["probability"] for row in first}) > 1
    assert predict("--model=siglip", "--classes=猫", "--query=photos", "--out=b.csv") == 0
    assert predict("--model=siglip", "--classes=emu", "--query=photos", "--unknown") == 1
    Path("siglip").rename("gone")
    assert main([*args, "--model=a.fsl"]) == 0
    assert table() == first


def test_deep_queries_are_read_as_the_saved_examples_were():
    for folder, first in (("deep", 0), ("dim", 9)):
        for name, gain in {"bright": 16, "dark": 4}.items():
            Path(folder, name).mkdir(parents=True)
            for variant in (first, first + 1):
                values = photo(0, variant, 5)[..., 0].astype("uint16") * gain
                Image.fromarray(values).save(f"{folder}/{name}/{variant}.tif")
    assert predict("--support=deep", "--save=deep.fsl") == 0
    assert storage.load("deep.fsl").examples.ranges == {"integers": [0, 4095]}
    assert main(["predict", "--model=deep.fsl", "--query=dim/dark"]) == 0
    assert [row["label"] for row in table()] == ["dark"] * 2


def test_a_saved_classifier_takes_a_new_class_and_starts_without_slow_imports():
    assert predict("--save=birds.fsl") == 0
    Path("weights").rename("moved")
    Path("examples").rename("moved too")
    Path("more/emu").mkdir(parents=True)
    Image.fromarray(photo(3, 0)).save("more/emu/0.png")
    assert main(["predict", "--model=birds.fsl", "--support=more", "--save=birds.fsl"]) == 0
    assert main(["predict", "--model=birds.fsl", "--query=photos", "--gallery=g.html"]) == 0
    assert all(row["label"] == row["true_label"] for row in table())

    Image.fromarray(photo(3, 1)).save("one.png")
    code = (
        "import sys; from fsl_jax.main import main\n"
        "main(['predict', '--model=birds.fsl', '--query=one.png'])\n"
        "print({'sklearn', 'orbax', 'matplotlib', 'huggingface_hub'} & set(sys.modules))"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300)
    assert "one.png: emu (" in out
    assert out.endswith("set()\n")
