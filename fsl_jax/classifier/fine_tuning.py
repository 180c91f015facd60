"""Adapting a classifier's network to its examples, if examples that are held out say it helps."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from fsl_jax import ops
from fsl_jax.classifier import names
from fsl_jax.classifier.core import Classifier
from fsl_jax.classifier.embedding import Embedder
from fsl_jax.classifier.examples import Examples, unit
from fsl_jax.classifier.tuning import Problem
from fsl_jax.data.augment import Augment
from fsl_jax.data.readers.images import Source
from fsl_jax.errors import UserError, some
from fsl_jax.model.encoder import Encoder
from fsl_jax.runtime import precision
from fsl_jax.runtime.console import progress
from fsl_jax.types import Variables

HELD_OUT, LEAST_EXAMPLES = 4, 8  # one in so many; and of each of two classes
STEPS, BATCH, RATE = 100, 16, 1e-4
PENALTY, SCALE = 0.3, 10.0  # of the linear layer that it starts from
AUGMENT = Augment(min_area=0.7, flip=True, jitter=0.2)


def check(is_auto: bool, counts: list[int]) -> None:
    if not is_auto:
        raise UserError("Fine-tuning needs the head auto.")
    if sum(count >= LEAST_EXAMPLES for count in counts) < 2:
        raise UserError(
            f"Fine-tuning needs at least {LEAST_EXAMPLES} examples of each of two classes, and "
            "helps with dozens."
        )


def fine_tuned(classifier: Classifier, given: Mapping[str, Source]) -> tuple[Classifier, str]:
    """The better of the classifier and its adapted form, and a sentence on why.

    An example's photo is `given` under its name, or else read from there.
    """
    e, embedder = classifier.examples, classifier.embedder
    unseen = [[row for row in rows if e.digests[row] not in classifier.seen] for rows in e.members]
    check(classifier.is_auto, list(map(len, unseen)))
    sources = [given.get(name, name) for name in e.names]
    images = list(embedder.read(sources, e.levels))
    digests = [isinstance(image, np.ndarray) and embedder.digest_of(image) for image in images]
    if gone := [e.names[row] for row, digest in enumerate(digests) if digest != e.digests[row]]:
        raise UserError(f"Fine-tuning needs the examples' photos. Gone or changed: {some(gone)}.")

    held = np.array([row for rows in unseen for row in rows[HELD_OUT - 1 :: HELD_OUT]])
    rows = np.setdiff1d(np.arange(len(images)), held)
    encoder = _trained(classifier, images, rows)
    network = dataclasses.replace(
        classifier.network, weights=classifier.network.weights | {"encoder": encoder}
    )
    embedder = Embedder(network, embedder.closely)
    anew = zip(e.rows, embedder(sources, e.levels, "examples"), strict=True)
    examples = Examples.of((row._replace(photo=photo) for row, photo in anew), e.ranges)

    # Both are judged by the same rows, and choose their settings by those alone.
    plain = classifier.changed(seen=classifier.seen | {e.digests[row] for row in rows})
    tuned = plain.changed(embedder=embedder, examples=examples)
    before, after = ((each.audit.guess == e.indices)[held].sum() for each in (plain, tuned))
    likelier = np.log(tuned.audit.own_probability / plain.audit.own_probability).sum() > 0
    outcome = f"{after:,} of {len(held):,} held-out examples are right with it, {before:,} without"
    if after > before and likelier:
        return tuned, f"Fine-tuning is kept: {outcome}."
    return classifier, f"Fine-tuning is dropped, as it is not clearly better: {outcome}."


def _trained(classifier: Classifier, images: list[Any], rows: np.ndarray) -> Variables:
    """The encoder's variables after training on these rows. Of joined networks the last trains.

    The linear layer starts from its fit, so as not to spoil the features (Kumar et al., 2022).
    """
    e, network = classifier.examples, classifier.network
    encoder, everything = network.model.encoder, flatten_dict(network.weights["encoder"])
    parts = getattr(encoder.backbone, "parts", ())
    prefix = ("backbone", f"parts_{len(parts) - 1}") if parts else ("backbone",)
    encoder = Encoder(parts[-1], size=encoder.size) if parts else encoder
    paths = {  # in `encoder`'s variables -> in the network's
        (path[0], "backbone", *path[1 + len(prefix) :]): path
        for path in everything
        if path[1 : 1 + len(prefix)] == prefix
    }
    own = {path: everything[whole] for path, whole in paths.items()}
    moving = {path: own.pop(path) for path in list(own) if _trains(path, encoder.backbone)}

    vectors = unit(e.tokens[rows].mean(1)[:, -names.widths(network)[-1] :])
    problem = Problem([vectors], [1.0], e.indices[rows], None)
    params = moving, tuple(SCALE * np.float32(x) for x in problem.solve(PENALTY, 0))
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, RATE, STEPS // 10, STEPS))

    def loss(params: Any, fixed: Any, pictures: Array, labels: Array, key: Array) -> Array:
        moving, (kernel, bias) = params
        augment = jax.vmap(lambda picture, key: AUGMENT(picture, key, len(picture)))
        pictures = augment(pictures, jax.random.split(key, BATCH))
        tokens: Any = encoder.apply(unflatten_dict(fixed | moving), pictures)
        logits = ops.normalize(tokens.mean(1)) @ kernel + bias
        targets = optax.smooth_labels(jax.nn.one_hot(labels, len(bias)), 0.1)
        return jnp.mean(optax.softmax_cross_entropy(logits, targets))

    @jax.jit
    @precision.exact
    def step(params: Any, state: Any, *batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    rng, chances = np.random.default_rng(0), problem.weights / problem.weights.sum()
    state, fixed = optimizer.init(params), jax.device_put(own)
    with progress("fine-tune", STEPS, "step") as bar:
        for key in jax.random.split(jax.random.key(0), STEPS):
            drawn = rng.choice(rows, BATCH, p=chances)
            pictures = np.stack([classifier.embedder.pixels(images[row]) for row in drawn])
            batch = fixed, pictures, e.indices[drawn], key
            params, state = jax.block_until_ready(step(params, state, *batch))
            bar.update()
    return unflatten_dict(everything | {paths[k]: np.asarray(x) for k, x in params[0].items()})


def _trains(path: tuple[str, ...], backbone: Any) -> bool:
    """The last third of a transformer's blocks, or every parameter of another network."""
    if not hasattr(backbone, "depth"):
        return path[0] == "params"
    block = re.fullmatch(r"encoder\.layer\.(\d+)", path[2])
    return bool(block and int(block[1]) >= 2 * backbone.depth // 3)
