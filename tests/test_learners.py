"""Learners against the same steps in PyTorch, and in whole runs."""

import chex
import jax
import numpy as np
import pytest
from albums import photos
from episodes import clustered, random_variables
from helpers import FLOAT32, reduced_run

from fsl_jax import FewShotClassifier, experiment, heads
from fsl_jax.backbones import BACKBONES
from fsl_jax.backbones.conv4 import Conv4
from fsl_jax.config import checks, loading
from fsl_jax.learners.base import Blocks
from fsl_jax.model import building
from fsl_jax.types import Support, Training
from fsl_jax.workdir import Workdir

WAYS, SHOTS, SHAPE = 3, 2, (9, 4)


class Pair:
    """A learner on the last block of a Conv-64F, and that block in PyTorch."""

    def __init__(self, name, **options):
        self.torch = torch = pytest.importorskip("torch")
        self.f = torch.nn.functional
        blocks = Blocks(Conv4(widths=(6,) * 4, pools=0), first=3)
        self.head = heads.build(name, **options).clone(blocks=blocks)
        self.variables = random_variables(self.head, SHAPE)
        self.support, self.query, self.labels = clustered(0, WAYS, SHOTS, 2, *SHAPE)
        self.own = jax.tree.map(torch.tensor, self.variables.get("params", {}))
        params, statistics = (
            self.variables["blocks"][k]["block4"] for k in ("params", "batch_stats")
        )
        self.statistics = [torch.tensor(statistics["bn"][name]) for name in ("mean", "var")]
        start = params["conv"]["kernel"], params["bn"]["scale"], params["bn"]["bias"]
        self.start = [torch.tensor(x, requires_grad=True) for x in start]
        self.known = torch.arange(WAYS).repeat_interleave(SHOTS)

    def embed(self, weights, tokens, film=(1, 0)):
        kernel, scale, bias = weights[:3]
        x = self.torch.tensor(tokens).reshape(-1, 3, 3, 4).permute(0, 3, 1, 2)
        x = self.f.conv2d(x, kernel.permute(3, 2, 0, 1), padding=1)
        x = self.f.batch_norm(x, *self.statistics, scale, bias).flatten(2).mT
        return (film[0] * x + film[1]).relu().mean(1)

    def descend(self, logits, weights, rate, steps, second_order=True):
        for _ in range(steps):
            loss = self.f.cross_entropy(logits(weights, self.support), self.known)
            slopes = self.torch.autograd.grad(loss, weights, create_graph=second_order)
            weights = [x - rate * slope for x, slope in zip(weights, slopes, strict=True)]
        return weights

    def zeros(self):
        return [self.torch.zeros(shape, requires_grad=True) for shape in ((WAYS, 6), WAYS)]

    def check(self, logits):
        score = jax.jit(lambda *x: heads.score(self.head.bind(self.variables), *x).logits)
        found = np.asarray(score(Support.full(self.support), self.query))
        expected = logits.detach().numpy()
        assert np.ptp(expected, axis=1).max() > 0.01
        np.testing.assert_allclose(found - found[:, :1], expected - expected[:, :1], atol=2e-4)


@pytest.mark.parametrize("first_order", [False, True])
def test_maml_and_its_outer_gradient(first_order):
    pair = Pair("maml", steps=3, learning_rate=0.5, first_order=first_order)

    def logits(weights, tokens):
        return pair.f.linear(pair.embed(weights, tokens), *weights[3:])

    adapted = pair.descend(logits, pair.start + pair.zeros(), 0.5, 3, not first_order)
    pair.check(expected := logits(adapted, pair.query))
    pair.f.cross_entropy(expected, pair.torch.tensor(pair.labels)).backward()

    def loss(blocks):
        head = pair.head.bind({"blocks": blocks})
        episode = head.prepare_episode(Support.full(pair.support), pair.query)
        return head.loss(*episode, pair.labels, Training(jax.random.key(0)))[0]

    found = jax.jit(jax.grad(loss))(pair.variables["blocks"])["params"]["block4"]
    np.testing.assert_allclose(found["conv"]["kernel"], pair.start[0].grad, atol=1e-5)


def test_mtl_scales_filters_and_shifts_biases():
    pair = Pair("mtl", steps=5, learning_rate=0.5)
    kernel, scale, bias = pair.start
    weights = kernel * pair.own["block4.conv.kernel"], scale, bias + pair.own["block4.bn.bias"]

    def logits(classifier, tokens):
        return pair.f.linear(pair.embed(weights, tokens), *classifier)

    pair.check(logits(pair.descend(logits, pair.zeros(), 0.5, 5), pair.query))


def test_tadam_conditions_the_layer_on_the_task():
    pair = Pair("tadam")
    task, film = pair.embed(pair.start, pair.support).mean(0), []
    for name in ("gamma", "beta"):
        own, x = pair.own[f"block4.bn.{name}"], task
        for i in range(3):
            x = pair.f.silu(x @ own[f"Dense_{i}"]["kernel"] + own[f"Dense_{i}"]["bias"]) + x * (
                i > 0
            )
        film.append(own["multiplier"] * x + (name == "gamma"))
    support, query = (pair.embed(pair.start, x, film) for x in (pair.support, pair.query))
    distances = pair.torch.cdist(query, support.reshape(WAYS, SHOTS, -1).mean(1)) ** 2
    pair.check(-pair.own["log_scale"].exp() * distances)


@pytest.mark.parametrize("transductive", [False, True])
def test_fine_tuning_follows_pytorchs_adam(transductive):
    pair = Pair("fine_tuning", steps=4, learning_rate=0.02, transductive=transductive)
    means = pair.embed(pair.start, pair.support).reshape(WAYS, SHOTS, -1).mean(1)
    weights = [*pair.start, pair.f.normalize(means).detach().requires_grad_(), pair.zeros()[1]]

    def logits(tokens):
        return pair.f.linear(pair.f.normalize(pair.embed(weights, tokens)), *weights[3:])

    losses = [
        lambda: pair.f.cross_entropy(logits(pair.support), pair.known),
        lambda: pair.torch.distributions.Categorical(logits=logits(pair.query)).entropy().mean(),
    ]
    optimizer = pair.torch.optim.Adam(weights, 0.02)
    for loss in losses[: 1 + transductive] * 4:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    pair.check(logits(pair.query))


@pytest.mark.parametrize(
    "name", [name for name in BACKBONES if name not in ("conv4_leaky", "wrn28_10")]
)
def test_the_cached_and_the_adapted_blocks_make_the_whole_backbone(name):
    options = {"backbone.name": name, "backbone.widths": "4,4,4,4", "backbone.pools": 1}
    options |= {"features.size": 8, "head.cached_blocks": 1 + len(name) % 3}
    model = building.build(checks.settings(loading.load("configs/maml.py", options | FLOAT32)), 3)
    rng = np.random.default_rng(0)
    weights = jax.tree.map(
        lambda x: rng.uniform(0.1, 0.5, x.shape).astype(x.dtype),
        jax.eval_shape(model.init, jax.random.key(0)),
    )

    @jax.jit
    def both(images):
        head, variables = model.bound_head(weights)
        halfway = model.encoder.apply(weights["encoder"], images)
        whole = model.whole_encoder.apply(weights["encoder"], images)
        return head.apply(variables, halfway, method="unadapted"), whole

    chex.assert_trees_all_close(*both(rng.integers(0, 256, (2, 8, 8, 3), np.uint8)), rtol=1e-5)


@pytest.mark.slow
def test_a_learner_trains_the_backbone_and_then_serves_every_command(
    pretrained, optimised, tmp_path
):
    options = {"backbone.from_run": str(pretrained), "train.steps": 3, "train.episodes_per_step": 2}
    assert (
        reduced_run("maml", tmp_path, options | {"head.cached_blocks": 3, "eval.episodes": 20}) > 60
    )
    before, after = (
        Workdir(run).trained().weights["encoder"]["params"]["backbone"]
        for run in (pretrained, tmp_path)
    )
    assert all(
        np.any(before[block]["conv"]["kernel"] != after[block]["conv"]["kernel"])
        for block in before
    )
    (plain,) = experiment.retest(tmp_path, {"head.name": "protonet"})
    (own,) = experiment.retest(tmp_path, {})
    assert own["protonet"]["accuracy"] == plain["accuracy"]

    images, labels = photos([2, 2])
    adapting, usual = (
        FewShotClassifier(tmp_path, head).fit(images, labels) for head in (None, "ridge")
    )
    assert adapting.score(images, labels) == 1
    # Which examples are nearest does not depend on the head.
    np.testing.assert_allclose(*(each.transform(images) for each in (adapting, usual)), atol=0.01)
