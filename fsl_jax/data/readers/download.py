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
from fsl_jax.errors import UserError, naming
from fsl_jax.runtime import caches
from fsl_jax.runtime.console import progress, say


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
PATIENCE = 10  # seconds for the server to answer, or to send more


def cifar_100() -> Path:
    """The folder of the prepared dataset, which is downloaded if it is not there."""
    home = caches.cache_dir() / "tfds"
    prepared = home / NAME / RELEASE  # TFDS gives it this name when it is complete
    if not prepared.exists():
        with cache.locked(home):
            if not prepared.exists():
                _prepare(home)
    return prepared


def _prepare(home: Path) -> None:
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
    downloads = home / "downloads"
    for leftover in (home / NAME, downloads):  # of a killed attempt
        shutil.rmtree(leftover, ignore_errors=True)
    if not (brought := by_hand.exists()):
        downloads.mkdir()
        _fetch(url, downloads / FILE_NAME, cure)

    import tensorflow_datasets as tfds

    config = tfds.download.DownloadConfig(
        manual_dir=home if brought else downloads, try_download_gcs=False
    )
    try:
        _builder(tfds, url, home).download_and_prepare(download_config=config)
    except tfds.download.download_manager.NonMatchingChecksumError:
        wrong = by_hand if brought else "The download"
        raise UserError(
            f"{wrong} has the wrong checksum: it is cut off, a web page or another file. {cure}"
        ) from None
    shutil.rmtree(downloads, ignore_errors=True)


def _fetch(url: str, path: Path, cure: str) -> None:
    """TFDS would retry for minutes, and wait for ever on a stall, in a thread deaf to Ctrl-C."""
    import requests

    try:
        answer = requests.get(url, stream=True, timeout=PATIENCE)
    except requests.RequestException:
        raise UserError(f"CIFAR-100's server cannot be reached. {cure}") from None
    with answer:
        if answer.status_code != 200:
            raise UserError(f"CIFAR-100's server answers with error {answer.status_code}. {cure}")
        say(f"Downloading {url}")
        try:
            with (
                naming(path),
                path.open("wb") as file,
                progress("download", CIFAR_100.size >> 20, "MiB") as bar,
            ):
                for chunk in answer.iter_content(2**20):
                    file.write(chunk)
                    bar.update()
        except requests.RequestException:
            raise UserError(
                f"The download of CIFAR-100 was cut off or stalled. Run again. Or: {cure}"
            ) from None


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
