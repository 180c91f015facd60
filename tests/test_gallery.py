"""The page that `predict --gallery` writes."""

import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from albums import photo, write_classes
from helpers import contents
from PIL import Image
from predicting import NAMES, labels, predict, table

from fsl_jax.main import main

pytestmark = pytest.mark.usefixtures("among_photos")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_one_class_gets_an_anomaly_and_a_heat_map():
    write_classes(Path("examples"), NAMES, 12)
    assert predict("--support=examples/cat", "--query=photos", "--gallery=g.html") == 0
    assert [row["label"] for row in table()] == ["cat"] * 2 + ["unknown"] * 4
    assert float(table()[0]["anomaly"]) < float(table()[2]["anomaly"])
    assert sum(attrs.get("alt") == "heat map" for _, attrs in Page("g.html").tags) == 6
    args = ["--support=examples/cat", "--query", "examples/cat", "photos/dog"]
    assert predict(*args, "--sort-into=sorted") == 0
    assert min(float(row["anomaly"]) for row in table()) < 0
    assert sorted(path.name for path in Path("sorted").iterdir()) == ["cat", "unsorted"]
    before = contents(Path("examples"))
    assert predict(*args, "--sort-into=examples") == 1
    assert contents(Path("examples")) == before


def test_a_person_corrects_labels_in_a_browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    Path("photos/owl/101.png").rename(odd := 'photos/owl/é, "<b>".png')
    assert predict("--query=photos", "--gallery=g.html", "--next=2") == 0
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser, args=["--disable-quic"]).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto(Path("g.html").absolute().as_uri())
        shown = page.locator(".photo:visible")
        page.select_option("#kind", ".next")
        assert shown.count() == 2
        page.select_option("#kind", "")
        page.select_option("#label", "cat")
        first, second = (os.path.relpath(card.get_attribute("data-path")) for card in shown.all())
        shown.first.click()
        assert page.locator("dialog img").bounding_box()["width"] > 300
        page.click("#suggestions button:has-text('dog')")
        page.keyboard.press("/")
        page.keyboard.type("=new\n")
        page.keyboard.press("Escape")
        page.select_option("#label", "")
        page.fill("#search", "<B>")
        shown.focus()
        for key in ("2", "Delete", "1"):
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as("corrections.csv")
    assert not faults
    assert "'=new" in Path("corrections.csv").read_text()
    assert predict("--support=corrections.csv", "--save=a.fsl") == 0
    assert labels("a.fsl") == {first: "dog", second: "=new", odd: "owl"}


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
    assert [tag for tag, attrs in page.tags if tag == "script" or "onerror" in attrs] == ["script"]
    assert [attrs["src"][:5] for tag, attrs in page.tags if tag == "img"] == ["data:"] * 5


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
