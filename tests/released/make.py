"""Store runs and classifiers as a release writes them, with the answers that it gives.

usage: PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/released/make.py OUT.zip

format-1.zip is from commit f8a7550. This file uses only what the user docs show, so that any
release can run it.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from albums import SMALL, photos, write_classes, write_dinov2
from helpers import TINY
from tqdm import tqdm

from fsl_jax import FewShotClassifier, experiment
from fsl_jax.config import loading
from fsl_jax.workdir import Workdir

OPTIONS = TINY | {"data.image_size": 28, "eval.ways": 3, "train.ways": 3, "eval.shots": (1, 2)}
OPTIONS |= {"pretrain.validations": 0, "train.validations": 1, "train.shots": 2}
EXTRAS = {"pretrain.rotation_weight": 0.5, "pretrain.average": 0.9, "pretrain.optimizer": "muon"}
# The rates and the temperature are those that format 1's recipes had.
SSFORMERS = {"train.learning_rate": 3e-3, "train.backbone_rate": 0.03}
RELATION = {"head.width": 8, "train.learning_rate": 0.01, "train.backbone_rate": 0.01}
FEAT = {"backbone.name": "resnet12", "pretrain.dense": True, "head.temperature": 64.0}
RUNS = {  # the method, its options, and the step of both stages together at which it is stopped
    "ssformers": ("ssformers", SSFORMERS, None),
    "relation": ("relation", RELATION, None),
    "feat": ("feat", FEAT, None),
    "stopped-in-pretrain": ("protonet", EXTRAS, 2),
    "stopped-in-train": ("can", {}, 6),
}
SUPPORT, QUERY = photos([2, 3, 4], noise=150), photos([2, 2, 2], first=100, noise=150)[0]


def write_images(folder):
    return write_classes(folder, [f"class-{n}" for n in range(11)], 8, noise=250)


def run(name, images, workdir):
    method, options, _ = RUNS[name]
    options = OPTIONS | options | {"data.path": str(images)}
    return experiment.run(loading.load(f"configs/{method}.py:folder", options), workdir)


def stop_at(step):
    """Sends SIGTERM when the training bars have counted so many steps."""
    update, count = tqdm.update, 0

    def counted(bar, n=1):
        nonlocal count
        count += bar.unit == "step"
        if bar.unit == "step" and count == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(bar, n)

    return mock.patch.object(tqdm, "update", counted)


def weights_of(workdir):
    leaves = jax.tree.leaves_with_path(Workdir(workdir).trained().weights)
    return {jax.tree_util.keystr(path): np.ravel(leaf).tolist() for path, leaf in leaves}


def main(out, scratch):
    images, stored, answers = write_images(scratch / "images"), scratch / "stored", {}
    for name, (_, _, stop) in RUNS.items():
        unbroken = (scratch if stop else stored) / name
        answers[name] = {"rows": run(name, images, unbroken), "weights": weights_of(unbroken)}
        if stop:
            try:
                with stop_at(stop):
                    run(name, images, stored / name)
            except KeyboardInterrupt as stopped:
                print(stopped)
    classifiers = {
        "dinov2.fsl": FewShotClassifier(write_dinov2(scratch / "dinov2"), options=SMALL),
        "ssformers.fsl": FewShotClassifier(stored / "ssformers"),
    }
    for name, classifier in classifiers.items():
        classifier.fit(*SUPPORT).save(stored / name)
        answers[name] = classifier.predict_proba(QUERY).tolist()
    (stored / "answers.json").write_text(json.dumps(answers))
    shutil.make_archive(out.removesuffix(".zip"), "zip", stored)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
