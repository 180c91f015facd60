"""Downloading through TFDS, from a server on loopback, and reading what TFDS has prepared."""

import hashlib
import http.server
import json
import socket
import struct
import sys
import threading

import pytest
import stored
from stored import SAMPLE, contents, expected, load

from fsl_jax.data.readers import download
from fsl_jax.errors import UserError
from fsl_jax.runtime import caches


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """An empty cache, no TensorFlow, and no host but loopback."""
    monkeypatch.setenv("FSL_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolve, refused = socket.getaddrinfo, []

    def only_loopback(host, *args, **options):
        if host != "127.0.0.1":
            refused.append(host)
            raise OSError(host)
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not refused and "tensorflow" not in sys.modules


@pytest.fixture
def archive(tmp_path, monkeypatch):
    content = stored.packed(stored.cifar_binary(tmp_path)).read_bytes()
    known = download.Archive("", len(content), hashlib.sha256(content).hexdigest())
    monkeypatch.setattr(download, "CIFAR_100", known)
    return content


@pytest.fixture
def server(archive, monkeypatch):
    """Its `answer` is a status, the length that it promises, and what it sends."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, length, body = self.server.answer
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)
            self.server.hang_up.wait(60)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer = 200, len(archive), archive
        server.hang_up = threading.Event()
        server.hang_up.set()
        monkeypatch.setenv("FSL_JAX_CIFAR_URL", f"http://127.0.0.1:{server.server_port}/get")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_one_download_serves_both_benchmarks(server):
    assert contents(load("", "cifar_fs", 32)) == stored.cifar_expected("cifar_fs")
    server.answer = 404, 0, b""
    assert contents(load("", "fc100", 32)) == stored.cifar_expected("fc100")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda whole: (200, len(whole), whole[:5000]), "was cut off"),
        (lambda whole: (200, 5000, whole[:5000]), "wrong checksum"),
        (lambda whole: (200, len(whole), whole[:-1] + b"?"), "wrong checksum"),
        (lambda whole: (200, 6, b"<html>"), "wrong checksum"),
        (lambda whole: (503, 0, b""), "error 503"),
    ],
)
def test_a_failed_download_is_named_and_not_kept(server, archive, answer, message):
    good, server.answer = server.answer, answer(archive)
    with pytest.raises(UserError, match=message):
        load("", "cifar_fs", 32)
    server.answer = good
    assert contents(load("", "cifar_fs", 32)) == stored.cifar_expected("cifar_fs")


def test_a_stalled_download_ends(server, archive, monkeypatch):
    monkeypatch.setattr(download, "PATIENCE", 0.5)
    server.answer = 200, len(archive), archive[:5000]
    server.hang_up.clear()
    with pytest.raises(UserError, match="stalled"):
        load("", "cifar_fs", 32)
    server.hang_up.set()


@pytest.mark.parametrize("silent", [False, True])
def test_without_network_the_file_can_be_brought_by_hand(archive, monkeypatch, silent):
    by_hand = caches.cache_dir() / "tfds" / "cifar-100-binary.tar.gz"
    monkeypatch.setattr(download, "PATIENCE", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if silent:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/cifar-100-binary.tar.gz"
        monkeypatch.setenv("FSL_JAX_CIFAR_URL", url)
        with pytest.raises(UserError, match=f"cannot be reached. Fetch {url} .* as {by_hand}"):
            load("", "cifar_fs", 32)
        by_hand.write_bytes(archive[:-9])
        with pytest.raises(UserError, match=f"{by_hand} has the wrong checksum"):
            load("", "cifar_fs", 32)
        by_hand.write_bytes(archive)
        assert contents(load("", "cifar_fs", 32)) == stored.cifar_expected("cifar_fs")


def test_the_checksum_is_the_one_that_tfds_has_on_record():
    import tensorflow_datasets as tfds

    known = tfds.download.checksums.get_all_url_infos()[download.CIFAR_100.url]
    assert (known.size, known.checksum) == download.CIFAR_100[1:]


def prepare(home, splits, tfrecord=False):
    """`splits` has pairs of image and class; a class of None is withheld."""
    import tensorflow_datasets as tfds

    names = sorted({label for pairs in splits.values() for _, label in pairs if label})

    class Things(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "photo": tfds.features.Image(),
                "kind": tfds.features.ClassLabel(names=names),
                "place": tfds.features.ClassLabel(num_classes=1),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("photo", "kind"),
            )

        def _split_generators(self, manager):
            return {name: self._generate_examples(pairs) for name, pairs in splits.items()}

        def _generate_examples(self, pairs):
            for number, (image, label) in enumerate(pairs):
                yield number, {"photo": stored.png(image), "kind": label or -1, "place": 0}

    builder = Things(data_dir=home, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    folder = home / "things" / "1.0.0"
    if tfrecord:  # TFDS writes its default format only through TensorFlow
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        for name in splits:
            records = builder.as_data_source(name, deserialize_method=raw)
            content = b"".join(struct.pack("<Q4x", len(r)) + r + bytes(4) for r in records)
            (folder / f"things-{name}.tfrecord-00000-of-00001").write_bytes(content)
        info = json.loads((folder / "dataset_info.json").read_text()) | {"fileFormat": "tfrecord"}
        (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def pairs(classes, rows=slice(None)):
    return [(image, name) for name, images in classes.items() for image in images[rows]]


@pytest.mark.parametrize("tfrecord", [False, True])
def test_prepared_splits_of_different_classes_are_kept(tmp_path, tfrecord):
    splits = dict(zip(("train", "validation", "test"), map(pairs, SAMPLE.values()), strict=True))
    folder = prepare(tmp_path / "tfds", splits, tfrecord)
    assert contents(load(tmp_path / "tfds", "tfds")) == expected()
    (shard,) = folder.glob("things-test.tfrecord*" if tfrecord else "things-test.*")
    shard.write_bytes(shard.read_bytes()[:-100] if tfrecord else b"")
    with pytest.raises(UserError, match="cannot be read"):
        load(folder, "tfds")


def test_prepared_splits_of_the_same_classes_are_pooled(tmp_path):
    classes = SAMPLE["train"] | SAMPLE["val"] | SAMPLE["test"]
    splits = {
        "train": pairs(classes, slice(2)),
        "validation": pairs(classes, slice(2, 3)),
        "test": [(stored.CIFAR[0], None)],
    }
    dataset = load(prepare(tmp_path / "tfds", splits), "tfds")
    assert contents(dataset) == contents(load(stored.class_folders(tmp_path / "own", classes)))
