"""The right things become the classes, in training and in `predict`, or the choice is offered."""

import json
import re
import shlex
import zipfile

import numpy as np
import pytest
import stored
from stored import contents, load, noise, png, write

from fsl_jax.classifier import support
from fsl_jax.data.readers.images import read_image
from fsl_jax.errors import UserError

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
IMAGES = noise(NAMES, 4)
RIGHT = {name: sorted(image.tobytes() for image in images) for name, images in IMAGES.items()}
BY_CLASS = ["train", "train", "val", "val", "test", "test"]
BY_IMAGE = ["train", "train", "valid", "test"]
EXTRA = png(noise("x", 1, 9)["x"][0])


def lay_out(root, pattern):
    """Write the images at `pattern`. Returns the fields that it can use, for each image."""
    rows = []
    for kind, name in enumerate(NAMES):
        for i, image in enumerate(IMAGES[name]):
            row = {"name": name, "kind": kind, "i": i, "id": 4 * kind + i, "half": i % 2}
            row |= {"own": BY_CLASS[kind], "part": BY_IMAGE[i], "again": kind % 2}
            row["path"] = pattern.format(**row)
            rows.append(row | {"file": write(root / row["path"], png(image)).name})
    return rows


def tabled(pattern, table, header, line, unlabelled=""):
    """A layout whose `table` has a line for each image. All four are patterns."""

    def writer(root):
        tables = {}
        for row in lay_out(root, pattern):
            ticks = ", ".join(str(int(name == row["name"])) for name in NAMES)
            lines = tables.setdefault(table.format(**row), [header] * bool(header))
            lines.append(line.format(**row, ticks=ticks))
        for name, lines in tables.items():
            write(root / name, "\n".join(lines) + "\n")
        if unlabelled:
            write(root / unlabelled, EXTRA)

    return writer


def in_folders(pattern, unlabelled=""):
    return lambda root: lay_out(root, pattern) and unlabelled and write(root / unlabelled, EXTRA)


def in_json(form):
    def writer(root):
        rows = lay_out(root, "images/{name}/{i}.png")
        for split, stem in {"train": "base", "val": "val", "test": "novel"}.items():
            write(root / f"{stem}.json", json.dumps(form([r for r in rows if r["own"] == split])))

    return writer


def in_coco(root):
    rows = lay_out(root, "loc{half}/{id}.png")
    content = {
        "images": [{"id": row["id"], "file_name": row["path"]} for row in rows],
        "annotations": [{"image_id": row["id"], "category_id": row["kind"]} for row in rows * 2],
        "categories": [{"id": kind, "name": name} for kind, name in enumerate(NAMES)],
    }
    write(root / "annotations.json", json.dumps(content))


def with_test_table(name, content):
    train = tabled("train/{id}.png", "train.csv", "id,site,label", "{file},S,{name}", "test/t.png")
    return lambda root: (train(root), write(root / name, content))


def easyfsl(rows):
    names = sorted({row["name"] for row in rows})
    return {"class_names": names, "class_roots": [f"./data/own/images/{name}" for name in names]}


def closer_look(rows):
    paths, labels = zip(*((f"/home/a/{r['path']}", r["kind"]) for r in rows), strict=True)
    return {"label_names": NAMES, "image_names": paths, "image_labels": labels}


def pooled(dataset):
    return {name: own for classes in contents(dataset).values() for name, own in classes.items()}


def examples(root, labels=""):
    pairs, _ = support.read(root, labels)
    pixels = sorted((name, read_image(path, 8).tobytes()) for path, name in pairs)
    return {name: [own for label, own in pixels if label == name] for name, _ in pixels}


def advised(error):
    """The sets of options that an error offers."""
    flags = re.findall(r"--config\.data\.(\w+)(?:=('[^']*'|[^\s]*\w))?", str(error.value))
    return [{name: shlex.split(value)[0] if value else True} for name, value in flags]


UNSPLIT = {
    "kaggle": tabled("train/{id}.png", "train.csv", "image,label", "{file},{name}", "test/0.png"),
    "ids": tabled("train/x{id}.png", "labels.csv", "id,species", "x{id},{name}"),
    "numbers": tabled(
        "train/{id}.png", "trainLabels.csv", ",id,a", "{i},{id},{name}", "test/0.png"
    ),
    "suffixed": tabled("train_images/{id}.png", "train.csv", "image_id,breed,age", "{id},{name},3"),
    "days": tabled("day {i}/{id}.PNG", "labels.csv", ",filepath,label", "{id},{path},{name}"),
    "a-table-a-day": tabled(
        "2020-01-0{i}/{kind}.png", "2020-01-0{i}/labels.tsv", "", "{file}\t{name}"
    ),
    "hugging-face": tabled(
        "train/{id}.png", "train/metadata.jsonl", "", '{{"file_name": "{file}", "label": "{name}"}}'
    ),
    "text": tabled("all/a {id}.png", "list.txt", "", "{file}  {name}"),
    "text-numbers": tabled("{name}/{i}.png", "list.txt", "", "{path} {kind}"),
    "sizes": tabled("{name}/{i}.png", "sizes.csv", "file,width,height", "{path},8,{id}"),
    "predictions": tabled("{name}/{i}.png", "p.csv", "path,label,probability", "{path},ant,1"),
    "submission": tabled("{name}/{id}.png", "sample_submission.csv", "id,label", "{file},0"),
    "cub": tabled("images/{name}/{i}.png", "images.txt", "", "{id} {name}/{file}"),
    "checksums": tabled("{name}/{i}.png", "md5.txt", "", "ab{id}  {path}"),
    "only-splits": tabled("{name}/{i}.png", "a.csv", "file,split", "{path},{part}"),
    "numbers-in-text": tabled("day{i}/{id}.png", "labels.txt", "", "{id} {name}"),
    "ham": tabled("HAM_part_{half}/x{id}.png", "a.csv", "image_id,dx,sex", "x{id},{name},s{half}"),
    "guessed": tabled("2021-01-0{i} zoo/{id}.png", "a.csv", "file,what", "{file},{name}"),
    "coco": in_coco,
    "test-without-labels": with_test_table("test.csv", "id,site\nt.png,S"),
    "test-withheld": with_test_table("test/metadata.csv", "file_name,label\nt.png,-1"),
    "eval-inside": lambda root: (
        [lay_out(root, "{name}/{part}/{i}.png")]
        + [p.rename(p.with_name("eval")) for p in root.glob("*/test")]
    ),
    "outings-inside": in_folders("{name}/2021-0{kind}-1{half} zoo/{i}.png"),
    "splits-inside": in_folders("{name}/{part}/{i}.png"),
    "one-split-inside": in_folders("{name}/train/{i}.png"),
    "years-inside": in_folders("{name}/202{half}/{i}.png"),
    "lone-split": in_folders("test/{name}/{i}.png"),
    "flat-test": in_folders("train/{name}/{i}.png", "test/0.png"),
    "wrapped-test": in_folders("train/train/{name}/{i}.png", "test/images/0.png"),
    "test-beside": in_folders("{name}/{i}.png", "test/0.png"),
    "unsorted": in_folders("{name}/{i}.png", "Unsorted/0.png"),
}
SPLIT_BY_CLASS = {
    "set-column": tabled("all/{id}.png", "a.csv", "file,class,set", "{file},{name},{own}"),
    "path-number": tabled("x/{name}/a {i}.png", "{own}.txt", "", "{name}/{file} {kind}"),
    "numbered-again": tabled("{name}/{i}.png", "{own}.csv", "", "{path},{again}"),
    "named-tables": tabled("all/{id}.png", "labels_{own}.csv", "", "{file},{name}"),
    "easyfsl": in_json(easyfsl),
    "closer-look": in_json(closer_look),
    "prefixed": in_folders("seg_{own}/seg_{own}/{name}/{i}.png", "seg_pred/seg_pred/0.png"),
    "suffixed": in_folders("{own}Set/{name}/{i}.png"),
}
SPLIT_BY_IMAGE = {
    "roboflow": tabled(
        "{part}/{id}.png", "{part}/_classes.csv", ", ".join(["filename", *NAMES]), "{file}, {ticks}"
    ),
    "hugging-face": tabled(
        "{part}/{id}.png", "{part}/metadata.csv", "file_name,label", "{file},{name}"
    ),
    "prefixed": in_folders("seg_{part}/{name}/{i}.png"),
    "eval": lambda root: [
        in_folders("{part}/{name}/{i}.png")(root),
        (root / "test").rename(root / "eval"),
        (root / "valid").rename(root / "dev"),
    ],
    "with-unsorted": in_folders("{part}/{name}/{i}.png", "test/unlabeled/0.png"),
}


@pytest.mark.parametrize("layout", UNSPLIT)
def test_one_reading_serves_training_and_prediction(root, layout):
    UNSPLIT[layout](root)
    dataset = load(root)
    assert pooled(dataset) == examples(root) == RIGHT
    for unused in (p for p in root.rglob("*") if p.is_file() and p.read_bytes() == EXTRA):
        assert f"not used: {unused.relative_to(root).parts[0]}/ (1)" in " ".join(dataset.notes)
    if layout in ("sizes", "predictions", "submission"):
        assert f"not used: {next(root.glob('*.csv')).name}" in " ".join(dataset.notes)


@pytest.mark.parametrize("layout", SPLIT_BY_CLASS)
def test_a_split_of_the_classes_is_kept(root, layout):
    SPLIT_BY_CLASS[layout](root)
    dataset = load(root)
    assert pooled(dataset) == RIGHT
    assert [name for split in dataset.splits.values() for name in split.classes] == NAMES
    assert layout.endswith("fixed") or examples(root) == RIGHT


@pytest.mark.parametrize("layout", SPLIT_BY_IMAGE)
def test_a_split_of_the_images_is_refused_with_advice_that_works(root, layout):
    SPLIT_BY_IMAGE[layout](root)
    with pytest.raises(UserError, match="share classes: ant, bee") as error:
        load(root)
    (options,) = advised(error)
    assert pooled(load(root, **options)) == RIGHT

    training = {name: sorted(x.tobytes() for x in images[:2]) for name, images in IMAGES.items()}
    if not list(root.rglob("*.csv")):
        with pytest.raises(UserError, match="holds splits") as error:
            examples(root)
        root = type(root)(*shlex.split(str(error.value).partition("--support=")[2]))
    assert examples(root) == training


@pytest.mark.parametrize(
    ("writer", "message", "right"),
    [
        (in_folders("site {half}/{name}/{i}.png"), "either level", 1),
        (in_folders("{name}/batch {half}/{i}.png"), "either level", 0),
        (tabled("{name}/{i}.png", "a b.csv", "file,who", "{path},x{half}"), "column 'who'", 1),
        (tabled("by {half}/{id}.png", "a b.csv", "file,what", "{file},{name}"), "column 'what'", 0),
        (tabled("{name}/{i}.png", "a.csv", "file,a,b", "{path},x{i},3"), "which column", 0),
        (in_folders("{name}/{i}.png", "labels.xlsx"), "CSV UTF-8", 0),
    ],
)
def test_of_two_readings_each_is_offered(root, writer, message, right):
    writer(root)
    with pytest.raises(UserError, match=message) as error:
        load(root)
    options = advised(error)[right]
    assert pooled(load(root, **options)) == examples(root, **options) == RIGHT


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (lambda all_: all_[:3], "only 3 of the 24"),
        (lambda all_: ["ant/0.png,bee", *all_[1:]], "1 of its"),
    ],
)
def test_a_table_does_not_overrule_class_folders_unasked(root, lines, message):
    rows = lay_out(root, "{name}/{i}.png")
    write(root / "labels.csv", "\n".join(lines([f"{r['path']},{r['name']}" for r in rows])))
    with pytest.raises(UserError, match=message) as error:
        examples(root)
    by_table, by_folders = (examples(root, **options) for options in advised(error))
    assert by_table != by_folders == RIGHT


def test_two_tables_that_disagree_are_refused_and_a_named_one_may_lie_anywhere(root):
    tabled("all/{id}.png", "old.csv", "", "{file},{kind}")(root)
    tabled("all/{id}.png", "new.csv", "", "{file},{name}")(root)
    with pytest.raises(UserError, match=r"old.csv, line 1: .*new.csv.*data.labels"):
        load(root)
    table = (root / "new.csv").rename(root.parent / "new.csv")
    assert pooled(load(root, labels=str(table))) == RIGHT
    table.write_text(table.read_text().replace("ant", "elk"))
    assert "elk" in pooled(load(root, labels=str(table)))


def test_a_row_with_two_classes_ticked_is_named(root):
    SPLIT_BY_IMAGE["roboflow"](root)
    write(table := root / "test/_classes.csv", table.read_text().replace("1, 0", "1, 1", 1))
    with pytest.raises(UserError, match="line 2 has several classes: ant, bee"):
        load(root)


@pytest.mark.parametrize("counts", [(2, 2, 2), (4, 2, 2)])
def test_numbers_that_start_again_in_each_split_are_not_merged(root, counts):
    splits = zip(("train", "val", "test"), counts, strict=True)
    stored.class_folders(root, noise(f"{s}/{n}" for s, count in splits for n in range(count)))
    with pytest.raises(UserError, match="start again") as error:
        load(root)
    dataset = load(root, **advised(error)[-1])
    assert [split.counts.tolist() for split in dataset.splits.values()] == [[2] * n for n in counts]
    if counts[0] > counts[1]:
        assert len(advised(error)) == 1
        with pytest.raises(UserError, match="start again"):
            load(root, resplit=True)


@pytest.mark.parametrize("names", [("train/ant", "test/Ant"), ("train/red fox", "train/red_fox")])
def test_one_class_spelt_in_two_ways_is_refused(root, names):
    stored.class_folders(stored.split_folders(root), noise(names))
    with pytest.raises(UserError, match=r"both classes '(Ant|red).*one spelling"):
        load(root)


@pytest.mark.parametrize(
    "names",
    [
        ["train", "bus", "car"],
        ["valid", "invalid", "torn"],
        ["bullet_train", "test_tube", "novel", "base", "car"],
        ["A", "a", "A+", "A-"],
        ["1965", "1970", "1975"],
        [f"{alphabet}/character0{i}" for alphabet in ("Greek", "Latin") for i in (1, 2)],
    ],
)
def test_classes_that_only_look_like_something_else(root, names):
    assert sorted(pooled(load(stored.class_folders(root, noise(names))))) == sorted(names)


def test_two_unsorted_splits_do_not_make_a_class(root):
    lay_out(root, "train/{name}/{i}.png")
    stored.class_folders(root, noise(["val/images", "test/images"]))
    assert pooled(load(root, resplit=True)) == RIGHT


def test_folders_by_day_never_stand_in_for_a_table_that_is_not_understood(root):
    tabled("2024-01-0{i}/{id}.png", "a.txt", "", "{path} {kind} 0.{id}")(root)
    with pytest.raises(UserError, match="which column is the class") as error:
        load(root)
    assert not advised(error)


def test_predict_does_not_take_sites_for_classes(root):
    lay_out(root, "site{half}/{name}/{i}.png")
    with pytest.raises(UserError, match="either level") as error:
        examples(root)
    assert examples(root, **advised(error)[1]) == RIGHT


def test_splits_alone_are_no_classes(root):
    lay_out(root, "{part}/{id}.png")
    for read, message in (
        (load, "no dataset"),
        (examples, "no folders of images that are classes"),
    ):
        with pytest.raises(UserError, match=message):
            read(root)


def test_one_name_in_two_unicode_forms_is_one_class(root):
    stored.class_folders(root, noise(["caf\u00e9", "cafe\u0301", "b", "c"]))
    assert len(pooled(load(root))["café"]) == len(examples(root)["café"]) == 4


def test_what_is_left_out_or_merged_is_said(root):
    names = [f"{split}/{split}{n}" for split in ("train", "dev", "test") for n in "ab"]
    stored.class_folders(root, noise([*names, "train/traina/more", "extra/x", "train", "run/a"]))
    for name in ("run/config.json", "run/.lock", "train/empty/.keep", "train/a.mov", "test.txt"):
        write(root / name, "{}")
    assert load(root).notes == (
        "Folders with no images in them are not classes: empty.",
        "These classes include their subfolders: traina.",
        "These images are not used: extra/ (2), train/0.png and 1 beside it.",
        "These tables or lists are not used: test.txt.",
        "Files of kinds that are not read: 1 .mov.",
    )


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_a_zip_is_read_as_its_unpacked_files_are(root, separator):
    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(), self.flag_bits

    with zipfile.ZipFile(root / "a.zip", "w") as archive:
        for name, images in IMAGES.items():
            archive.writestr(Unflagged(f"猫{name}{separator}"), b"")
            for i, image in enumerate(images):
                archive.writestr(Unflagged(f"猫{name}{separator}{i}.png"), png(image))
    assert pooled(load(root / "a.zip")) == {f"猫{name}": own for name, own in RIGHT.items()}


def test_brightness_compares_across_the_classes_of_a_deep_dataset(root):
    ramp = np.arange(64, dtype=np.uint16).reshape(8, 8) + 1
    stored.class_folders(
        root, {name: [ramp * gain - 1] for name, gain in zip("abc", (4, 16, 64), strict=True)}
    )
    assert {name: max(image) for name, (image,) in pooled(load(root)).items()} == {
        "a": 16,
        "b": 64,
        "c": 255,
    }


@pytest.mark.parametrize(("side", "kept"), [(40, 84), (84, 84), (120, 120), (500, 168)])
def test_the_papers_recipe_keeps_the_pixels_that_its_patches_need(root, side, kept):
    stored.class_folders(root, noise("abc", 1, side))
    assert load(root, "folder,paper", 84).image_size == kept
