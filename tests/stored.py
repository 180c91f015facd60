"""One small dataset, written in each form that the readers know."""

import io
import pickle
import shutil

import numpy as np
from PIL import Image

from fsl_jax.config.recipes import recipe
from fsl_jax.data import datasets
from fsl_jax.data.splitting import standard_classes

SIDE = 8
RANDOM = np.random.default_rng(0)
SAMPLE = {
    split: {f"n{n:08d}": RANDOM.integers(0, 256, (3, SIDE, SIDE, 3), np.uint8) for n in numbers}
    for split, numbers in {"train": (1, 4, 12), "val": (2, 7), "test": (3, 30)}.items()
}
CIFAR_NAMES = sorted(standard_classes("cifar_fs"))
CIFAR = RANDOM.integers(0, 256, (300, 32, 32, 3), np.uint8)
CIFAR_LABELS = RANDOM.permutation(300) % 100


def load(path, name="folder", size=SIDE, **options):
    data = recipe("protonet", name).data
    data.update(path=str(path), image_size=size, **options)
    return datasets.load(data)


def contents(dataset):
    """Split -> class -> its images' bytes, in any order."""
    return {
        name: {
            label: sorted(image.tobytes() for image in split.images[split.labels == number])
            for number, label in enumerate(split.classes)
        }
        for name, split in dataset.splits.items()
    }


def expected(sample=SAMPLE):
    return {
        split: {name: sorted(i.tobytes() for i in images) for name, images in classes.items()}
        for split, classes in sample.items()
    }


def noise(names, count=2, side=SIDE):
    rng = np.random.default_rng(2)
    return {name: rng.integers(0, 256, (count, side, side, 3), np.uint8) for name in names}


def png(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def class_folders(root, classes):
    for name, images in classes.items():
        for number, image in enumerate(images):
            write(root / name / f"{number}.png", png(image))
    return root


def split_folders(root, names=("train", "val", "test")):
    for name, classes in zip(names, SAMPLE.values(), strict=True):
        class_folders(root / name, classes)
    return root


def flat(split):
    """A split's images, class numbers and class names, shuffled."""
    names = list(SAMPLE[split])
    order = np.random.default_rng(1).permutation(3 * len(names))
    return np.concatenate(list(SAMPLE[split].values()))[order], order // 3, names


def csv_lists(root, header="filename,label\n", row="{file},{label}\n", at="", file="{}_{}.png"):
    for split in SAMPLE:
        images, labels, names = flat(split)
        text = header
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            name = file.format(names[label], number)
            write(root / "images" / name, png(image))
            text += row.format(file=name, label=names[label], windows=name.replace("/", "\\"))
        write(root / at / f"{split}.csv", text)
    return root


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's str, and NumPy's modules by their old names."""

    def save_string(self, value):
        value = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + len(value).to_bytes(4, "little") + value)

    dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def python2(content):
    Python2Pickler(buffer := io.BytesIO(), 2).dump(content)
    return buffer.getvalue().replace(b"numpy._core", b"numpy.core")


def ren_mini(root, dumps=python2):
    for split, name in zip(SAMPLE, ("train", "validation", "test"), strict=True):
        images, labels, names = flat(split)
        rows = {name: list(np.flatnonzero(labels == i)) for i, name in enumerate(names)}
        content = {"image_data": images, "class_dict": rows}
        write(root / f"mini-imagenet-cache-{name}.pkl", dumps(content))
    write(root / "mini-imagenet-bookkeeping-train.pkl", dumps({}))
    return root


def gidaris(root):
    for split, name in zip(SAMPLE, ("train_phase_train", "val", "test"), strict=True):
        images, labels, names = flat(split)
        numbers = {name: 70 - i for i, name in enumerate(names)}
        content = {"data": images, "labels": (70 - labels).tolist(), "catname2label": numbers}
        write(root / f"miniImageNet_category_split_{name}.pickle", python2(content))
    for name in ("val", "test"):
        write(root / f"miniImageNet_category_split_train_phase_{name}.pickle", "not to be read")
    return root


def ren_tiered(root, form="png", key="label_specific"):
    for split in SAMPLE:
        images, labels, names = flat(split)
        described = {"label_specific_str": names} if key == "label_specific" else {}
        write(root / f"{split}_labels.pkl", python2({key: labels.astype(np.int32)} | described))
        if form == "png":
            files = [np.frombuffer(png(image), np.uint8)[:, None] for image in images]
            write(root / f"{split}_images_png.pkl", python2(files))
        else:
            np.savez(root / f"{split}_images.npz", images=images[..., ::-1])
    return root


def metaoptnet(root, prefix="CIFAR_FS"):
    for split in SAMPLE:
        images, labels, _ = flat(split)
        content = {"data": images, "labels": list(labels * 5)}  # NumPy scalars: 0, 5, 10
        write(root / f"{prefix}_{split}.pickle", python2(content))
    write(root / f"{prefix}_train_val.pickle", "not to be read")
    return root


def tadam(root):
    for split in SAMPLE:
        images, labels, _ = flat(split)
        np.savez_compressed(root / f"few-shot-{split}.npz", features=images, targets=labels)
    return root


def cifar_python(root):
    root /= "cifar-100-python"
    write(root / "meta", python2({"fine_label_names": CIFAR_NAMES}))
    planes = CIFAR.transpose(0, 3, 1, 2).reshape(300, -1)
    for name, rows in (("train", slice(250)), ("test", slice(250, None))):
        content = {"data": planes[rows], "fine_labels": CIFAR_LABELS[rows].tolist()}
        write(root / name, python2(content))
    return root


def cifar_binary(root):
    root /= "cifar-100-binary"
    write(root / "fine_label_names.txt", "\n".join(CIFAR_NAMES) + "\n\n")
    planes = CIFAR.transpose(0, 3, 1, 2).reshape(300, -1)
    records = np.column_stack([CIFAR_LABELS // 5, CIFAR_LABELS, planes]).astype(np.uint8)
    write(root / "train.bin", records[:250].tobytes())
    write(root / "test.bin", records[250:].tobytes())
    return root


def cifar_expected(dataset):
    sample = {"train": {}, "val": {}, "test": {}}
    for name, split in standard_classes(dataset).items():
        sample[split][name] = CIFAR[np.equal(CIFAR_LABELS, CIFAR_NAMES.index(name))]
    return expected(sample)


def packed(folder, form="gztar"):
    """An archive in the place of `folder`."""
    archive = shutil.make_archive(str(folder), form, folder.parent, folder.name)
    shutil.rmtree(folder)
    return type(folder)(archive)
