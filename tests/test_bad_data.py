"""Leaky splits, damaged files and hostile archives are named."""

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

from fsl_jax.errors import UserError
from fsl_jax.runtime import caches


def test_shared_classes_are_refused_until_resplit(root):
    stored.class_folders(stored.split_folders(root) / "test", noise(["n00000004"]))
    with pytest.raises(UserError, match=r"share classes: n00000004\..*data.resplit"):
        load(root)
    splits = load(root, resplit=True).splits.values()
    assert sorted(name for split in splits for name in split.classes) == sorted(
        SAMPLE["train"] | SAMPLE["val"] | SAMPLE["test"]
    )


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
