"""`fsl-jax predict`: its tables, sorted folders and errors."""

import csv
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from albums import SIGLIP, need_hub, photo, write_classes, write_siglip
from helpers import ROOT, contents
from PIL import Image
from predicting import NAMES, labels, predict, table

from fsl_jax.backbones import pretrained
from fsl_jax.classifier import support
from fsl_jax.cli.predict import classifying
from fsl_jax.main import main

pytestmark = pytest.mark.usefixtures("among_photos")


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


@pytest.mark.parametrize(("separator", "encoding"), [(",", "utf-8"), (";", "utf-8-sig")])
def test_a_corrected_table_gives_examples(separator, encoding, capsys):
    write_classes(Path("examples"), NAMES, 10)
    Path("photos/cat/100.png").rename("=1.png")
    Path("photos/empty.png").touch()
    Image.fromarray(photo(7, 0)).save("photos/stranger.png")
    assert predict("--query", "photos", "=1.png", "--unknown=0.01", "--out=out/") == 0
    rows = table("out/predictions.csv")
    assert [row["label"] for row in rows[-3:]] == ["owl", "unknown", "cat"]
    rows[-1]["label"] = " owl "
    with Path("out/predictions.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([rows[0], *map(dict.values, rows)])
    assert predict("--support=examples", "--support=out/predictions.csv", "--save=a.fsl") == 0
    found = labels("a.fsl")
    assert found["=1.png"] == "owl" and found["photos/dog/100.png"] == "dog"
    assert not {"photos/stranger.png", "photos/empty.png"} & found.keys()
    assert predict("--support=out/predictions.csv", "--query=photos", "--out=out") == 1
    assert "would be replaced" in capsys.readouterr().err


def test_any_table_of_labels_gives_examples_and_its_paths_are_not_guessed(capsys):
    Path("examples/list.csv").write_text("file,species\ncat/0.png,a\ndog/0.png,b\n")
    assert predict("--support=examples/list.csv", "--save=a.fsl") == 0
    assert labels("a.fsl") == {"examples/cat/0.png": "a", "examples/dog/0.png": "b"}
    Path("examples/own.csv").write_text("path,label\ncat/0.png,a\n")
    write_classes(Path(), ["cat"], 1)
    assert predict("--support=examples/own.csv", "--save=b.fsl") == 1
    assert "may mean" in capsys.readouterr().err


@pytest.mark.parametrize("top", ["", "Checked on Monday,\n\n", "sep=,\n"])
def test_a_table_may_have_a_title_and_a_macs_accents(top, tmp_path):
    for name in ("caf\u00e9.jpg", "other.jpg"):
        (tmp_path / name).touch()
    table = tmp_path / "labels.csv"
    table.write_text(f"{top}path,label\ncafe\u0301.jpg,cup\nother.jpg,unknown\n", "utf-8")
    ((path, label),), _ = support.read(table)
    assert path.samefile(tmp_path / "caf\u00e9.jpg")
    assert label == "cup"


@pytest.mark.parametrize("link", [False, True])
def test_sorting_moves_and_replaces_nothing(link, capsys):
    Path("labels.csv").write_text("path,label\nexamples/cat/0.png,../up\nexamples/dog/0.png,dog\n")
    Path("photos/sorted/dog").mkdir(parents=True)
    Path("photos/sorted/dog/100.png").write_bytes(b"another photo")
    Path("photos/owl").rename("away")
    before = contents(Path("photos"))
    args = [
        "--support=labels.csv",
        "--query=photos",
        "--sort-into=photos/sorted",
        *["--link"] * link,
    ]
    assert predict(*args) == 0
    after = contents(Path("photos"))
    assert before.items() <= after.items()
    new = sorted(str(path.relative_to("photos/sorted")) for path in after.keys() - before.keys())
    assert new == ["__/up/100.png", "__/up/101.png", "dog/100 (2).png", "dog/101.png"]
    assert Path("photos/sorted/dog/101.png").is_symlink() == link
    assert Path("photos/sorted/dog/101.png").read_bytes() == before[Path("photos/dog/101.png")]
    Path("photos/sorted/__/up/100.png").rename("photos/sorted/dog/corrected.png")
    after = contents(Path("photos"))
    assert predict(*args) == 0
    assert contents(Path("photos")) == after and len(table()) == 4
    assert "another label: photos/sorted/dog/corrected.png (../up)." in capsys.readouterr().out


def test_the_table_goes_to_a_pipe_alone_or_has_tabs(capsys):
    args = ["--query=photos/cat", "--query", "photos/dog", "photos/cat/100.png", "--next=2"]
    assert predict(*args, "--out=-") == 0
    out, err = capsys.readouterr()
    assert [row["label"] for row in csv.DictReader(out.splitlines())] == ["cat"] * 2 + ["dog"] * 2
    assert re.search(r"labelling next:\n(  photos/\S+\n){2}$", err)
    assert predict(*args, "--out=a.tsv") == predict(*args, "--out=a.tsv") == 0
    assert Path("a.tsv").read_text().replace("\t", ",") == out


def test_the_files_are_written_when_nobody_reads_the_output(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert predict("--query=photos", "--save=birds.fsl") == 0
    assert len(table()) == 6 and Path("birds.fsl").exists()


def test_unknown_photos_keep_their_closest_label():
    write_classes(Path("examples"), NAMES, 10)
    Image.fromarray(photo(7, 0)).save("stranger.png")
    assert predict("--query=stranger.png", "--unknown") == 0
    (row,) = table()
    assert (row["label"], row["probability"]) == ("unknown", "")
    assert row["closest_label"] in NAMES


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give --query"),
        (["--query=nowhere"], "There is no photo or folder"),
        (["--query=weights"], "holds no images"),
        (["--query=weights/config.json"], "No photo in"),
        (["--query=photos", "--support=weights"], "has no folders of images"),
        (["--query=photos", "--support=predictions.csv", "--out=b.csv"], "are missing"),
        (["--query=photos", "--support=photos/cat/100.png"], "no table that is read"),
        (["--query=photos", "--out=x.xlsx"], "cannot be written as .xlsx"),
        (["--query=photos", "--gallery=x.pdf"], "ends in .html"),
        (["--query=photos", "--sort-into=examples"], "would pass for examples"),
        (["--query=photos", "--sort-into=predictions.csv/x"], "no folder that can be written"),
        (["--query=photos", "--link"], "needs --sort-into"),
        (["--query=photos", "--classes=emu"], "needs a text tower"),
        (["--query=photos", "--classes=Cat"], "one spelling"),
        (["--query=photos", "--forget=emu"], "not among the examples"),
        (["--query=photos", "--next=-1"], "From 0 to"),
        (["--query=photos", "--fine-tune"], "at least 8 examples"),
        (["--query=photos", "--model=examples"], "has no config.json"),
        (["--query=photos", "--model=photos/cat/100.png"], "is not a saved classifier"),
        (["--query=photos", "--out=photos/cat/100.png"], "cannot be written as"),
        (["--query=photos", "--gallery=page.html"], "is not such an output"),
        (["--query=photos", "--save=predictions.csv"], "a file of their own"),
        (["--query=photos", "--top-k=0"], "at least 1"),
        (["--query=photos", "--unknown=5"], "a share below 1"),
    ],
)
def test_mistakes_are_named_and_change_no_file(args, message, capsys):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("predictions.csv").write_text("path,label,probability\nearlier,cat,1\n")
    Path("page.html").write_text("<title>Mine</title>")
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

    monkeypatch.setattr(classifying, "_in_words", full_disk)
    assert predict("--query=photos") == 1
    assert table() == before
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("page", "hub"),
    [
        ("README.md", False),
        pytest.param("README.md", True, marks=pytest.mark.slow),
        ("docs/photos.md", False),
    ],
)
def test_the_examples_in_the_docs_run(page, hub, capsys):
    if hub:
        need_hub(pretrained.DEFAULT)
        need_hub(SIGLIP)
    else:
        Path(pretrained.DEFAULT).parent.mkdir()
        Path("weights").rename(pretrained.DEFAULT)  # a folder goes before a hub name
        write_siglip(Path(SIGLIP))
    for path in Path("examples").glob("*/*.png"):
        Image.open(path).save(path.with_suffix(".jpg"), quality=100, subsampling=0)
        path.unlink()
    Image.fromarray(photo(1, 50)).save("photos/1.jpg", quality=100, subsampling=0)
    Image.fromarray(photo(1, 51)).save("photo.jpg")
    write_classes(Path("more"), NAMES, 1, first=60)
    write_classes(Path(), ["good_parts"], 3)
    Path("corrections.csv").write_text("path,label\nphoto.jpg,dog\n")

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
