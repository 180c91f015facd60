"""Every stored form gives the same table, and bad data is named."""

import functools
import hashlib
import io
import os
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import stored
from stored import SAMPLE, contents, expected, load, noise, png, write

from fsl_jax.data.splitting import standard_classes
from fsl_jax.errors import UserError
from fsl_jax.runtime import caches

ALL_CLASSES = SAMPLE["train"] | SAMPLE["val"] | SAMPLE["test"]


def class_lists(root):
    stored.class_folders(root / "data", ALL_CLASSES)
    for split, classes in SAMPLE.items():
        write(root / "splits" / "ravi-larochelle" / f"{split}.txt", "\r\n".join(classes) + "\n\n")
    return root


def one_list(root):
    stored.csv_lists(root)
    rows = ["Split,Image,Class"]
    for split in SAMPLE:
        rows += [f"{split},{row}" for row in (root / f"{split}.csv").read_text().split()[1:]]
        (root / f"{split}.csv").unlink()
    return write(root / "labels.csv", "\n".join(rows)).parent


def ilsvrc(root):
    for split, classes in SAMPLE.items():
        rows = ["filename,label"]
        for name, images in classes.items():
            for number, image in zip((5, 9, 10, 11), [images[0] // 2, *images], strict=True):
                write(root / "ILSVRC" / name / f"{name}_{number}.JPEG", png(image))
            rows += [f"{name}{place:08d}.jpg,{name}" for place in (2, 3, 4)]
        write(root / f"{split}.csv", "\n".join(rows))
    return root


def form(writer, **options):
    return functools.partial(writer, **options)


FORMS = {
    "folders": stored.split_folders,
    "base-novel": form(stored.split_folders, names=("base", "Validation", "novel")),
    "meta": form(stored.split_folders, names=("meta-train", "meta_val", "meta-test")),
    "wrapped": lambda root: stored.split_folders(root / "a" / "b") and root,
    "zip": lambda root: stored.packed(stored.split_folders(root / "a"), "zip"),
    "tar-in-folder": lambda root: stored.packed(stored.ren_mini(root / "a"), "xztar") and root,
    "class-lists": class_lists,
    "one-list": one_list,
    "ilsvrc": ilsvrc,
    "ravi": stored.csv_lists,
    "feat": form(
        stored.csv_lists,
        at="split",
        header="filename, label, concept_label\n",
        row="{file}, {label}, 1, 2, 3\n",
    ),
    "libfewshot": form(stored.csv_lists, file="{}/{}.png"),
    "easyfsl": form(stored.csv_lists, header="class_name,image_name\n", row="{label},{file}\n"),
    "no-header": form(stored.csv_lists, header=""),
    "excel": form(
        stored.csv_lists,
        header="\ufeffsep=;\r\nMy list;;\r\n;;\r\nFile Name;Note;Label\r\n",
        row='"{windows}";"a, b";" {label}"\r\n;;\r\n',
        file="{}/{}.PNG",
    ),
    "tabs-and-absolute": form(
        stored.csv_lists, header="", row="C:\\Users\\me\\images\\{file}\t{label}\r"
    ),
    "ren-mini": stored.ren_mini,
    **{
        f"protocol-{number}": form(stored.ren_mini, dumps=form(pickle.dumps, protocol=number))
        for number in (2, 4, 5)
    },
    "gidaris": stored.gidaris,
    "ren-tiered": stored.ren_tiered,
    "ren-unpacked": form(stored.ren_tiered, form="npz"),
}
NAMELESS_FORMS = {
    "metaoptnet-tiered": form(stored.ren_tiered, form="npz", key="labels"),
    "metaoptnet-cifar": stored.metaoptnet,
    "tadam": stored.tadam,
}


@pytest.mark.parametrize("name", FORMS | NAMELESS_FORMS)
def test_every_form_gives_the_same_table(root, name):
    dataset, fingerprint = load((FORMS | NAMELESS_FORMS)[name](root)), hashlib.sha256()
    for split, classes in SAMPLE.items():
        by_hash = form(sorted, key=lambda image: hashlib.sha256(image.tobytes()).digest())
        table = np.concatenate([by_hash(classes[label]) for label in sorted(classes)])
        np.testing.assert_array_equal(dataset.splits[split].images, table, strict=True)
        fingerprint.update(table.tobytes() + np.full(len(classes), 3).tobytes())
    assert dataset.fingerprint == fingerprint.hexdigest()[:16]
    assert len(dataset.notes) == (name == "ilsvrc")  # which has images that its lists leave out
    if name in FORMS:
        assert contents(dataset) == expected()


def cifar_dump(root):
    for number, (image, label) in enumerate(zip(stored.CIFAR, stored.CIFAR_LABELS, strict=True)):
        part = "train" if number < 250 else "test"
        write(root / part / stored.CIFAR_NAMES[label] / f"{number}.png", png(image))
    return root


@pytest.mark.parametrize("name", ["cifar_fs", "fc100"])
@pytest.mark.parametrize(
    "writer",
    [
        stored.cifar_python,
        stored.cifar_binary,
        cifar_dump,
        lambda root: stored.packed(stored.cifar_python(root)),
        lambda root: (
            write(root / "other.zip", "x") and stored.packed(stored.cifar_binary(root)).parent
        ),
    ],
)
def test_cifar_is_pooled_and_split_by_the_standard_lists(root, name, writer):
    assert contents(load(writer(root), name, 32)) == stored.cifar_expected(name)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("mini_imagenet", [64, 16, 20]), ("tiered_imagenet", [351, 97, 160]), ("cub", [100, 50, 50])],
)
def test_bare_class_folders_take_the_standard_split(root, name, sizes):
    standard = standard_classes(name)
    stored.class_folders(root / "images", noise([*standard, "another"], 1))
    dataset = load(root, name)
    assert [len(split.classes) for split in dataset.splits.values()] == sizes
    assert all(standard[c] == s for s, split in dataset.splits.items() for c in split.classes)
    shutil.rmtree(root / "images" / min(standard))
    with pytest.raises(UserError, match=f"lacks 1 of .*{min(standard)}"):
        load(root, name)


def test_a_copy_that_is_not_the_benchmark_says_so(root):
    (note,) = load(stored.split_folders(root), "mini_imagenet").notes
    assert "3/2/2 classes, not 64/16/20; 21 images, not 60,000" in note


def test_the_name_chooses_among_datasets_in_one_folder(root):
    stored.metaoptnet(stored.metaoptnet(root), "FC100")
    write(root / "CIFAR_FS_test.pickle", "<html>")
    assert len(load(root, "fc100").splits["test"].images) == 6
    with pytest.raises(UserError, match=r"several datasets: .*cifar_fs.*fc100"):
        load(root)


@pytest.mark.parametrize("parts", [("images_background", "images_evaluation"), ("data", "data")])
def test_omniglot_is_split_by_alphabet(root, parts):
    names = [f"{parts[0]}/{a}/character0{i}" for a in "ABCDEF" for i in (1, 2)]
    test = [f"{a}/character0{i}" for a in ("Angelic", "ULOG") for i in (1, 2)]
    stored.class_folders(root, noise(names + [f"{parts[1]}/{name}" for name in test]))
    splits = load(root, "omniglot").splits
    train, val = ({c.split("/")[0] for c in splits[s].classes} for s in ("train", "val"))
    assert splits["test"].classes == tuple(test)
    assert (len(train), len(val), train | val) == (5, 1, set("ABCDEF"))


@pytest.mark.parametrize(
    ("count", "sizes"), [(3, [1, 1, 1]), (14, [6, 4, 4]), (15, [5, 5, 5]), (100, [64, 16, 20])]
)
def test_own_classes_are_split_by_seed(root, count, sizes):
    names = [f"group {n % 2}/class {n}" if n % 3 else f"класс {n}" for n in range(count)]
    stored.class_folders(root, noise(names))
    first, other = (load(root, split_seed=seed) for seed in (0, 1))
    assert [len(split.classes) for split in first.splits.values()] == sizes
    assert sorted(c for split in first.splits.values() for c in split.classes) == sorted(names)
    assert count == 3 or first.fingerprint != other.fingerprint
    assert load(shutil.move(root, root.with_name("moved"))).fingerprint == first.fingerprint


def test_a_missing_val_split_comes_from_the_training_classes(root):
    shutil.rmtree(stored.split_folders(root) / "val")
    splits = load(root).splits
    assert sorted(splits["train"].classes + splits["val"].classes) == list(SAMPLE["train"])
    assert splits["test"].classes == tuple(SAMPLE["test"])
    with pytest.raises(UserError, match="no classes for the val split"):
        load(root, "mini_imagenet")


def test_shared_classes_are_refused_until_resplit(root):
    stored.class_folders(stored.split_folders(root) / "test", noise(["n00000004"]))
    with pytest.raises(UserError, match=r"share classes: n00000004\..*data.resplit"):
        load(root)
    splits = load(root, resplit=True).splits.values()
    assert sorted(name for split in splits for name in split.classes) == sorted(ALL_CLASSES)


def test_a_class_copied_under_another_name_is_refused(root):
    shutil.copytree(stored.split_folders(root) / "train/n00000001", root / "test/copy")
    with pytest.raises(UserError, match="n00000001 and the test class copy hold the very same"):
        load(root)


def test_duplicate_images_are_reported(root):
    shutil.copy(stored.split_folders(root) / "train/n00000001/0.png", root / "test/n00000003/x.png")
    (note,) = load(root).notes
    assert "two splits (1)" in note and "n00000001/0.png" in note and "x.png" in note


def test_every_bad_image_is_named_and_skipped_only_on_request(root):
    stored.split_folders(root)
    write(root / "train/n00000001/empty.jpg", "")
    write(root / "test/n00000003/cut.png", png(stored.CIFAR[0])[:500])
    (root / "val/n00000002/link.png").symlink_to("nowhere")
    names = r"(?s)empty.jpg is empty.*link.png cannot.*cut.png .*truncated.*skip_unreadable"
    with pytest.raises(UserError, match=names):
        load(root)
    dataset = load(root, skip_unreadable=True)
    assert contents(dataset) == expected() and "cut.png" in dataset.notes[0]
    with pytest.raises(UserError, match=names):  # although the cache now has the others
        load(root)


def test_many_bad_images_are_listed_in_a_file(root):
    stored.split_folders(root)
    for number in range(60):
        write(root / f"train/n00000001/bad{number}.jpg", "")
    with pytest.raises(UserError, match="All 60 are listed in"):
        load(root)
    (listed,) = caches.cache_dir().glob("data/*/unreadable.txt")
    assert len(listed.read_text().splitlines()) == 60


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gone.png,n00000001", "line 11: there is no gone.png"),
        ("wrong/n00000001_9.png,n00000001", "line 11: there is no wrong/"),
        ("new.png,", "line 11 needs an image file and a class"),
        ("Total,9", "line 11 needs an image file and a class"),
        ("new.png,N00000001", "Use one spelling"),
        ("new.png,a\nnew.png,b", "line 12: new.png is 'b', but 'a' on line 11"),
        ("twice.png,a", "twice.png could be"),
        ("new.png,caf\xe9", "CSV UTF-8"),
    ],
)
def test_faults_in_a_list_name_their_line(root, line, message):
    for name in ("new.png", "n00000001_9.png", "x/twice.png", "y/twice.png"):
        write(root / "images" / name, png(stored.CIFAR[0]))
    with (stored.csv_lists(root) / "train.csv").open("a", encoding="cp1252") as file:
        file.write(line)
    with pytest.raises(UserError, match=message):
        load(root)


def test_a_list_with_unnamed_extra_columns_is_not_guessed_at(root):
    with pytest.raises(UserError, match="which column is the class"):
        load(stored.csv_lists(root, header="", row="{file},7,{label}\n"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: b"\n<!DOCTYPE html><title>Quota exceeded", "is a web page"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (lambda whole: b"", "is empty"),
        (lambda whole: whole[: len(whole) // 2 + 1], "cut off"),
    ],
)
@pytest.mark.parametrize(
    "writer",
    [
        lambda root: stored.ren_mini(root) / "mini-imagenet-cache-test.pkl",
        lambda root: stored.ren_tiered(root) / "val_images_png.pkl",
        lambda root: stored.tadam(root) / "few-shot-val.npz",
        lambda root: stored.cifar_binary(root) / "test.bin",
        lambda root: stored.packed(stored.cifar_python(root)),
        lambda root: stored.packed(stored.cifar_python(root), "zip"),
    ],
)
def test_failed_downloads_are_named(root, writer, damage, message):
    file = writer(root)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=f"{file.name} .*{message}"):
        load(root)


@pytest.mark.parametrize(
    "writer",
    [
        lambda root: stored.packed(stored.cifar_binary(root)),
        lambda root: stored.ren_tiered(root, "npz") / "val_images.npz",
    ],
)
def test_a_changed_byte_in_an_archive_is_noticed(root, writer):
    archive = writer(root)
    content = bytearray(archive.read_bytes())
    content[len(content) // 2] ^= 1
    archive.write_bytes(content)
    with pytest.raises(UserError, match="damaged"):
        load(root)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": 1}, "has the keys x"),
        (7, "in a known form"),
        ({"data": np.zeros((2, 8, 8, 3), np.uint8), "labels": [0]}, "2 images for 1 labels"),
        ({"data": np.zeros((1, 3, 8, 8), np.uint8), "labels": [0]}, r"shape \(1, 3, 8, 8\)"),
    ],
)
def test_pickles_of_other_things(root, content, message):
    write(stored.metaoptnet(root) / "CIFAR_FS_val.pickle", pickle.dumps(content))
    with pytest.raises(UserError, match=f"CIFAR_FS_val.pickle .*{message}"):
        load(root)


@pytest.mark.parametrize("container", ["pickle", "npz"])
def test_stored_objects_cannot_run_code(root, container):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(root / "made"),)

    if container == "npz":
        np.savez(stored.tadam(root) / "few-shot-val.npz", features=np.array([MakesFolder()]))
    else:
        write(stored.metaoptnet(root) / "CIFAR_FS_val.pickle", pickle.dumps(MakesFolder()))
    with pytest.raises(UserError, match=r"would call \w+.mkdir|Python objects"):
        load(root)
    assert not (root / "made").exists()


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
@pytest.mark.parametrize("absolute", [False, True])
def test_archives_cannot_write_outside_their_folder(root, kind, absolute):
    name = str(root / "escaped") if absolute else "../../../../../../data/escaped"
    if kind == "zip":
        with zipfile.ZipFile(path := root / "a.zip", "w") as archive:
            archive.writestr(name, "x")
    else:
        with tarfile.open(path := root / "a.tar", "w") as archive:
            if kind == "link":
                link, name = tarfile.TarInfo("link"), "link/escaped"
                link.type, link.linkname = tarfile.SYMTYPE, str(root) if absolute else "../" * 6
                archive.addfile(link)
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(UserError, match=r"outside its folder|cannot be unpacked"):
        load(path)
    assert not list(root.parent.rglob("escaped"))


def test_paths_that_hold_no_dataset(root):
    notes = write(root / "a" / "notes.txt", "x")
    for path, name, message in [
        (root, "folder", f"no dataset in {root}, which holds a. Looked for: .*jpg"),
        (root / "missing", "folder", "missing, which does not exist"),
        (notes, "folder", "is one file"),
        ("", "mini_imagenet", "needs --config.data.path"),
        (root, "glyphs", "Name yours after the config"),
        (stored.class_folders(root.parent / "two", noise("ab")), "folder", "too few.*predict"),
    ]:
        with pytest.raises(UserError, match=message):
            load(path, name)
