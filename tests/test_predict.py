import csv
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from pathlib import Path

import pytest
from albums import SMALL, need_hub, photo, write_classes, write_dinov2
from helpers import ROOT, flags
from PIL import Image

from fsl_jax.backbones import pretrained
from fsl_jax.classifier import storage
from fsl_jax.cli.predict import folders
from fsl_jax.main import main

NAMES = ["cat", "dog", "owl"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dinov2(Path("weights"))
    write_classes(Path("examples"), NAMES, 3)
    write_classes(Path("photos"), NAMES, 2, first=100)


def predict(*args):
    return main(["predict", "--model=weights", *flags(SMALL), "--support=examples", *args])


def table(path="predictions.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_it_writes_the_table_and_reports_accuracy(capsys):
    Path("photos/dog/100.png").rename("photos/cat/really a dog.PNG")
    Path("photos/unsorted/deep").mkdir(parents=True)
    Image.fromarray(photo(2, 7)).resize((90, 60)).save("photos/unsorted/deep/x.webp")
    Path("photos/owl/cut.jpg").write_bytes(b"")
    Path("photos/owl/.DS_Store").write_bytes(b"junk")
    assert predict("--query=photos", "--top-k=2") == 0

    assert Path("predictions.csv").read_bytes().startswith(b"path,label,probability,label_2,")
    rows = {row["path"]: row for row in table()}
    assert len(rows) == 8
    wrong, loose = rows["photos/cat/really a dog.PNG"], rows["photos/unsorted/deep/x.webp"]
    assert (wrong["label"], wrong["true_label"]) == ("dog", "cat")
    assert (loose["label"], loose["true_label"]) == ("owl", "")
    assert 1 >= float(loose["probability"]) > float(loose["probability_2"])
    assert [rows["photos/owl/cut.jpg"][k] for k in ("label", "error")] == ["", "is empty"]
    out = capsys.readouterr().out
    assert "Leave-one-out accuracy on 9 examples: 100.0%" in out
    assert "photos/owl/cut.jpg is empty" in out
    assert "Accuracy on the 6 in class folders: 83.3%" in out
    assert "cat as dog (1)" in out
    assert "3 classes (cat, dog, owl)" in out and "Copies" not in out
    assert predict("--query=examples") == 0
    assert "Copies of examples, which flatter that accuracy: 9." in capsys.readouterr().out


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


@pytest.mark.parametrize(("old", "new"), [("png,cat", "png,owl"), ("error", "error,checked")])
def test_an_edited_table_is_never_replaced(old, new, capsys):
    assert predict("--query=photos") == predict("--query=photos/cat") == 0
    assert not Path("predictions.1.csv").exists()
    edited = Path("predictions.csv").read_text().replace(old, new, 1)
    for name in ("predictions.csv", "copy.csv"):
        Path(name).write_text(edited)
    assert predict("--query=photos") == 1
    assert "has been edited" in capsys.readouterr().err
    assert Path("predictions.csv").read_text() == edited
    kept = "copy.csv" if predict("--query=photos", "--out=copy.csv") else "copy.1.csv"
    assert Path(kept).read_text() == edited


def test_the_files_are_written_when_nobody_reads_the_output(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert predict("--query=photos", "--save=birds.fsl") == 0
    assert len(table()) == 6 and Path("birds.fsl").exists()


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


def test_names_stay_text_in_the_table_and_the_gallery():
    names = ["=1+1", "<img src=x onerror=alert(1)>", '猫, "é"']
    write_classes(Path("odd"), names, 2)
    files = ["@a.png", "<script>.png", os.fsdecode(b"caf\xe9.png")]
    os.chdir("photos/cat")
    for kind, file in enumerate(files):
        Image.fromarray(photo(kind, 50)).save(file)
    args = ["--model=../../weights", "--support=../../odd", "--query=.", "--gallery=g.html"]
    assert predict(*args) == 0

    assert Path("predictions.csv").read_bytes().startswith(b"\xef\xbb\xbfpath,")
    labels = {row["path"]: row["label"] for row in table()}
    assert labels["'@a.png"] == "'=1+1"
    assert labels["caf\\udce9.png"] == names[2]
    page = Page("g.html")
    assert all(name in page.text for name in (*names, "<script>.png"))
    assert not [tag for tag, attrs in page.tags if tag == "script" or "onerror" in attrs]
    assert [attrs["src"][:5] for tag, attrs in page.tags if tag == "img"] == ["data:"] * 5


def test_unknown_photos_keep_their_closest_label():
    write_classes(Path("examples"), NAMES, 10)
    Image.fromarray(photo(7, 0)).save("stranger.png")
    assert predict("--query=stranger.png", "--unknown") == 0
    (row,) = table()
    assert (row["label"], row["probability"]) == ("unknown", "")
    assert row["closest_label"] in NAMES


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


@pytest.mark.parametrize("method", ["ssformers", "can"])
def test_a_finished_run_classifies_and_shows_its_attention(finished_run, method):
    args = ["predict", "--support=examples", "--query=photos", "--gallery=g.html"]
    assert main([*args, f"--model={finished_run(method)}", "--save=run.fsl"]) == 0
    first = table()
    assert {row["label"] for row in first} <= set(NAMES)
    assert sum(attrs.get("alt") == "attention" for _, attrs in Page("g.html").tags) == 6
    assert main([*args, "--model=run.fsl"]) == 0
    assert table() == first
    assert main([*args, f"--model={finished_run(method)}", "--head=simpleshot"]) == 0
    assert table() != first


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give --query"),
        (["--query=nowhere"], "There is no photo or folder"),
        (["--query=weights"], "holds no images"),
        (["--query=weights/config.json"], "No photo in"),
        (["--query=photos", "--support=examples/cat"], "has no folders of images"),
        (["--query=photos", "--model=examples"], "has no config.json"),
        (["--query=photos", "--model=photos/cat/100.png"], "is not a saved classifier"),
        (["--query=photos", "--out=photos/cat/100.png"], "is not such an output"),
        (["--query=photos", "--gallery=weights/config.json"], "is not such an output"),
        (["--query=photos", "--save=predictions.csv"], "a file of their own"),
        (["--query=photos", "--top-k=0"], "at least 1"),
        (["--query=photos", "--unknown=5"], "a share below 1"),
    ],
)
def test_mistakes_are_named_and_change_no_file(args, message, capsys):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("predictions.csv").write_text("path,label,probability\nearlier,cat,1\n")
    before = files()
    assert predict(*args) == 1
    assert message in capsys.readouterr().err
    assert files() == before


def test_every_unreadable_example_is_named_and_stops_the_run(capsys):
    for name in ("cat/a.jpg", "owl/z.jpg"):
        Path("examples", name).write_bytes(b"<html>")
    assert predict("--query=photos") == 1
    assert re.search("cat/a.jpg is a web page.*owl/z.jpg", capsys.readouterr().err)
    assert not Path("predictions.csv").exists()


def test_a_failure_midway_leaves_the_earlier_table(monkeypatch):
    assert predict("--query=photos") == 0
    before = table()

    def full_disk(prediction):
        raise OSError("No space left on device")

    monkeypatch.setattr(folders, "_in_words", full_disk)
    assert predict("--query=photos") == 1
    assert table() == before
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("page", "hub"), [("README.md", False), ("README.md", True), ("docs/photos.md", False)]
)
def test_the_examples_in_the_docs_run(page, hub, capsys):
    if hub:
        need_hub(pretrained.DEFAULT)
    else:
        Path(pretrained.DEFAULT).parent.mkdir()
        Path("weights").rename(pretrained.DEFAULT)  # a folder goes before a hub name
    for path in Path("examples").glob("*/*.png"):
        Image.open(path).save(path.with_suffix(".jpg"), quality=100, subsampling=0)
        path.unlink()
    Image.fromarray(photo(1, 50)).save("photos/1.jpg", quality=100, subsampling=0)
    Image.fromarray(photo(1, 51)).save("photo.jpg")
    write_classes(Path("more"), NAMES, 1, first=60)

    text = (ROOT / page).read_text()
    commands = re.findall(r"^fsl-jax (predict .*)", text, re.MULTILINE)
    for command in commands:
        assert main(shlex.split(command, comments=True)) == 0
        if command == commands[0]:
            assert table()[0]["label"] == "dog"
    assert commands
    capsys.readouterr()
    if page == "README.md":
        exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
        assert capsys.readouterr().out.startswith("['dog']")
