"""Every stored form gives the same table, split as it should be."""

import functools
import hashlib
import pickle
import shutil

import numpy as np
import pytest
import stored
from stored import SAMPLE, contents, expected, load, noise, png, write

from fsl_jax.data.splitting import standard_classes
from fsl_jax.errors import UserError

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
