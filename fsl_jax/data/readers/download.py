"""CIFAR-100 through a TFDS builder. TFDS's own needs TensorFlow to unpack and to encode."""

import importlib.util
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from fsl_jax.data import cache
from fsl_jax.data.readers import archives, arrays
from fsl_jax.data.readers.listing import UNSPLIT, Tree
from fsl_jax.data.splitting import standard_classes
from fsl_jax.errors import UserError
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import say


class Archive(NamedTuple):
    url: str
    size: int
    sha256: str


CIFAR_100 = Archive(
    "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    168_513_733,
    "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
)
FILE_NAME = "cifar-100-binary.tar.gz"
NAME, RELEASE = "fsl_jax_cifar100", "1.0.0"
PATIENCE = 5  # seconds for the server to answer


def cifar_100() -> Path:
    """The folder of the prepared dataset, which is downloaded if it is not there."""
    home = caches.cache_dir() / "tfds"
    with cache.locked(home):
        if not (home / NAME / RELEASE).exists():  # TFDS gives it this name when it is complete
            _prepare(home)
    return home / NAME / RELEASE


def _prepare(home: Path) -> None:
    import requests

    url, by_hand = os.environ.get("FSL_JAX_CIFAR_URL") or CIFAR_100.url, home / FILE_NAME
    cure = (
        f"Fetch {url} ({CIFAR_100.size / 1e6:.0f} MB) yourself and save it as {by_hand}, "
        "or name any copy of CIFAR-100 with --config.data.path."
    )
    if not importlib.util.find_spec("array_record"):
        raise UserError(
            f"TFDS needs the package array_record to prepare CIFAR-100. Install it, or fetch {url} "
            "and name it with --config.data.path."
        )
    if not by_hand.exists():
        try:  # TFDS would retry for minutes
            with requests.get(url, stream=True, timeout=PATIENCE) as answer:
                status = answer.status_code
        except requests.RequestException:
            raise UserError(f"CIFAR-100's server cannot be reached. {cure}") from None
        if status != 200:
            raise UserError(f"CIFAR-100's server answers with error {status}. {cure}")
        say(f"Downloading {url} to {home}")

    import tensorflow_datasets as tfds

    for leftover in (home / NAME, *home.glob("downloads/**/*.tmp.*")):  # of a killed attempt
        shutil.rmtree(leftover, ignore_errors=True)
    config = tfds.download.DownloadConfig(manual_dir=home, try_download_gcs=False)
    try:
        _builder(tfds, url, home).download_and_prepare(download_config=config)
    except tfds.download.download_manager.NonMatchingChecksumError:
        wrong = by_hand if by_hand.exists() else "The download"
        raise UserError(
            f"{wrong} has the wrong checksum: it is cut off, a web page or another file. {cure}"
        ) from None
    except (requests.RequestException, tfds.download.DownloadError):
        raise UserError(f"The download of CIFAR-100 was cut off. Run again. Or: {cure}") from None
    shutil.rmtree(home / "downloads", ignore_errors=True)


def _builder(tfds: Any, url: str, home: Path) -> Any:
    expected = tfds.download.checksums.UrlInfo(
        size=tfds.core.utils.Size(CIFAR_100.size), checksum=CIFAR_100.sha256, filename=FILE_NAME
    )

    class Cifar100(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore
        """All 60,000 images in one split, since CIFAR-FS and FC100 divide them by class."""

        name = NAME
        VERSION = tfds.core.Version(RELEASE)
        url_infos = {url: expected}  # noqa: RUF012

        def _info(self) -> Any:
            features = {
                "image": tfds.features.Image(shape=(32, 32, 3), encoding_format="png"),
                "label": tfds.features.ClassLabel(names=sorted(standard_classes("cifar_fs"))),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, manager: Any) -> dict[str, Any]:
            return {"images": self._generate_examples(Path(manager.download(url)))}

        def _generate_examples(self, archive: Path) -> Iterator[tuple[str, dict[str, Any]]]:
            with tempfile.TemporaryDirectory(dir=home / NAME) as scratch:
                archives.unpack(archive, Path(scratch))
                (found,) = arrays.find_cifar(Tree(Path(scratch), Path(scratch)))
                classes: dict[str, Any] = found.read().splits[UNSPLIT]
            for label, rows in classes.items():
                for place, row in enumerate(rows):
                    Image.fromarray(row.fetch(row.number)).save(png := io.BytesIO(), "PNG")
                    yield f"{label}/{place}", {"image": png.getvalue(), "label": label}

    return Cifar100(data_dir=home, file_format="array_record")
