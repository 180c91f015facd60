"""The contract of every head. A new file in fsl_jax/heads/ comes under it by being there."""

import contextlib
import functools

import accelerators
import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags
from episodes import clustered, random_variables

from fsl_jax import heads
from fsl_jax.backbones import Backbone
from fsl_jax.backbones.conv4 import Conv4
from fsl_jax.errors import UserError
from fsl_jax.evaluation import inference
from fsl_jax.heads.base import Fitted, prepared
from fsl_jax.learners.base import Blocks, Learner
from fsl_jax.model.encoder import Encoder
from fsl_jax.types import Bound, Support, Training, positions

WAYS, SLOTS, QUERIES, POSITIONS, CHANNELS = 3, 3, 6, 4, 12
SHOTS = np.array([1, 2, 2])  # the last slot of every class is padding

OPTIONS = {name: {"name": name} for name in heads.names()} | {
    "protonet-cosine": {"name": "protonet", "metric": "cosine"},
    "ssformers-best_claim": {"name": "ssformers", "mask_rule": "best_claim"},
    "ssformers-dropout": {"name": "ssformers", "attention_dropout": 0.3},
    "ssformers-no_attention": {"name": "ssformers", "attention": False},
    "ssformers-cosine": {"name": "ssformers", "matching": "cosine"},
    "ssformers-neither": {"name": "ssformers", "attention": False, "matching": "cosine"},
    "can-mean": {"name": "can", "fusion": "mean"},
    "can-learned": {"name": "can", "fusion": "learned"},
    "relation-cross_entropy": {"name": "relation", "squared_error": False},
    "alpha_tim": {"name": "alpha_tim", "scale": 3.0},  # once it is certain, Adam follows rounding
    "dsn": {"name": "dsn", "dimensions": 1, "unit": True},
    "fine_tuning": {"name": "fine_tuning", "steps": 2},
    "fine_tuning-transductive": {"name": "fine_tuning", "steps": 2, "transductive": True},
    "leo": {"name": "leo", "latents": 4, "steps": 2, "fine_steps": 2},
    "maml": {"name": "maml", "steps": 2, "learning_rate": 0.1},
    "renet": {"name": "renet", "width": 8},
    "a_users": {"name": "own_parts:Spread"},
}
SELF_TRAINING = [f"{name}+T" for name in ("can", "ssformers", "matching")]
CASES = [*OPTIONS, *SELF_TRAINING]
INDUCTIVE = [case for case in OPTIONS if not heads.build(**OPTIONS[case]).transductive]

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-3, atol=1e-3)


class Subject:
    """A head with random variables, and the compiled functions that the tests share."""

    def __init__(self, head, self_training=False):
        if isinstance(head, Learner):  # its tokens enter the last block of a Conv-64F
            head = head.clone(blocks=Blocks(Conv4(widths=(8,) * 4, pools=0), first=3))
        self.head, self.self_training = head, self_training
        self.variables = random_variables(head, (POSITIONS, CHANNELS))
        self.logits = jax.jit(self.uncompiled_logits)
        self.gradients = jax.jit(jax.value_and_grad(self._loss, (0, 1, 2)))

    def scores(self, support, query):
        """Of prepared tokens."""
        return inference.score(Bound(self.head, self.variables), support, query, self.self_training)

    def prepare(self, support, query):
        head = self.head.bind(self.variables)
        return prepared(head, support), head.prepare(query)

    def uncompiled_logits(self, support, query):
        return self.scores(*self.prepare(support, query)).logits

    def _loss(self, params, tokens, query, mask):
        head = self.head.bind(self.variables | {"params": params}, mutable="batch_stats")
        episode = head.prepare_episode(Support(tokens, mask), query)
        return head.loss(*episode, jnp.arange(QUERIES) % WAYS, Training(jax.random.key(0)))[0]

    def loss_and_gradients(self, support, query):
        """In the parameters, the support's tokens and the query."""
        return self.gradients(self.variables.get("params", {}), support.tokens, query, support.mask)


@functools.cache
def subject(case):
    return Subject(heads.build(**OPTIONS[case.removesuffix("+T")]), case.endswith("+T"))


def episode(seed=0):
    """Unequal shots, with other images in the padding."""
    tokens, query, _ = clustered(seed, WAYS, SLOTS, QUERIES // WAYS, POSITIONS, CHANNELS)
    real = np.arange(SLOTS) < SHOTS[:, None]
    return Support(tokens, np.repeat(real[..., None], POSITIONS, -1)), query


def with_padding(support, filling):
    tokens = np.where(support.mask[..., None], support.tokens, filling)
    return Support(tokens.astype(np.float32), support.mask)


@pytest.mark.parametrize("case", CASES)
def test_logits_depend_on_both_sides(case):
    """Without this, a constant would pass the tests below."""
    (support, query), (other_support, other_query) = episode(0), episode(1)
    logits = subject(case).logits(support, query)
    chex.assert_shape(logits, (QUERIES, WAYS))
    chex.assert_tree_all_finite(logits)
    for changed in ((other_support, query), (support, other_query)):
        assert np.ptp(subject(case).logits(*changed) - logits, axis=1).max() > 0.01


@pytest.mark.parametrize("case", CASES)
def test_padding_changes_nothing(case):
    logits, (support, query) = subject(case).logits, episode()
    expected = logits(support, query)
    for filling in (0, 100, query[0]):  # a query itself is what any head would match best
        assert_close(logits(with_padding(support, filling), query), expected)
    assert_close(logits(Support(support.tokens[:, :-1], support.mask[:, :-1]), query), expected)


def with_absent_class(support, filling):
    """Class 1 is all padding."""
    tokens, mask = np.insert(support.tokens, 1, filling, 0), np.insert(support.mask, 1, False, 0)
    return Support(tokens, mask)


@pytest.mark.parametrize("case", CASES)
def test_an_absent_class_never_wins_and_changes_nothing(case):
    logits, (support, query) = subject(case).logits, episode()
    # The negated queries are far from every class, so that a logit of 0 would win.
    for queries, filling in ((query, query[0]), (-query, 0)):
        found = np.asarray(logits(with_absent_class(support, filling), queries))
        assert (jax.nn.softmax(found)[:, 1] == 0).all()
        assert_close(np.delete(found, 1, 1), logits(support, queries))


@pytest.mark.parametrize("case", [case for case in OPTIONS if case != "a_users"])
def test_our_heads_mask_an_absent_class_themselves(case):
    (support, query), head = episode(), subject(case).head.bind(subject(case).variables)
    call = jax.jit(lambda *episode: head(*head.prepare_episode(*episode)).logits)
    assert (call(with_absent_class(support, 0), -query)[:, 1] < -1e20).all()
    chex.assert_tree_all_finite(
        subject(case).loss_and_gradients(with_absent_class(support, 0), query)
    )


@pytest.mark.parametrize("name", [n for n in heads.names() if heads.find(n).semi_supervised()])
def test_an_absent_class_recruits_nothing(name):
    (support, query), head = episode(), subject(name).head.bind(subject(name).variables)
    score = jax.jit(lambda support: heads.score(head, support, query, episode(1)[1]).logits)
    found = np.asarray(score(with_absent_class(support, 0)))
    assert (found[:, 1] < -1e20).all()
    assert_close(np.delete(found, 1, 1), score(support))


@pytest.mark.parametrize("cells", [1, POSITIONS])
@pytest.mark.parametrize("case", OPTIONS)
def test_unprepared_tokens_are_scored_rightly_or_refused(case, cells):
    variables = random_variables(subject(case).head, (cells, CHANNELS))
    head = subject(case).head.bind(variables)
    support, query = jax.tree.map(jnp.array, episode())
    support, query = Support(*(x[:, :, :cells] for x in support)), query[:, :cells]
    with pytest.raises(UserError, match=r"heads\.score"):
        head(support, query)

    def half_prepared():
        """The logits of each call that skips one `prepare`, and is not refused."""
        skips = (
            lambda: head(head.fit(support), head.prepare(query)),
            lambda: head(Fitted(*support), query),  # as when another head wraps it
            lambda: head(head.prepare_episode(support, query)[0], query),
        )
        found = []
        for skip in skips:
            with contextlib.suppress(AssertionError, AttributeError, TypeError, ValueError):
                found.append(skip().logits)
        return found and [heads.score(head, support, query).logits, *found]

    expected, *found = jax.jit(half_prepared)() or [None]
    for logits in found:
        assert_close(logits, expected)


@pytest.mark.parametrize("case", OPTIONS)
def test_an_accelerators_rounding_does_not_reach_a_head(case):
    support, query = episode()
    head = subject(case).head.bind(subject(case).variables)
    with accelerators.rounding():
        found = jax.jit(lambda *episode: heads.score(head, *episode).logits)(support, query)
    assert_close(found, subject(case).logits(support, query), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("case", INDUCTIVE)
def test_tokens_from_bfloat16_give_nearly_the_same_probabilities(case):
    support, query = episode()
    tokens, rounded = (x.astype(jnp.bfloat16).astype(np.float32) for x in (support.tokens, query))
    episodes = (support, query), (Support(tokens, support.mask), rounded)
    assert_close(*(jax.nn.softmax(subject(case).logits(*one)) for one in episodes), atol=0.02)


@pytest.mark.parametrize("case", CASES)
def test_order_only_permutes_the_logits(case):
    logits, rng = subject(case).logits, np.random.default_rng(0)
    for seed in range(3):
        support, query = episode(seed)
        expected = np.asarray(logits(support, query))
        classes, slots = np.roll(np.arange(WAYS), 1), np.roll(np.arange(SLOTS), 1 + seed % 2)
        queries = rng.permutation(QUERIES)
        assert_close(logits(Support(*(x[classes] for x in support)), query), expected[:, classes])
        assert_close(logits(Support(*(x[:, slots] for x in support)), query), expected)
        assert_close(logits(support, query[queries]), expected[queries])


@pytest.mark.parametrize("case", INDUCTIVE)
def test_a_query_scores_the_same_alone(case):
    logits, (support, query) = subject(case).logits, episode()
    alone = [logits(support, query[i : i + 1]) for i in range(QUERIES)]
    assert_close(np.concatenate(alone), logits(support, query))


@pytest.mark.parametrize("case", CASES)
def test_chunked_equals_whole(case, monkeypatch):
    """Five queries go in chunks of two. What uses the queries together must still see all."""
    support, query = episode()

    def chunked_and_whole(support, query):
        ready = subject(case).prepare(support, query)
        whole = subject(case).scores(*ready)
        monkeypatch.setattr(inference, "pairwise_bytes", lambda _: 1)
        monkeypatch.setattr(inference, "LARGEST_CHUNK_BYTES", 2)
        return subject(case).scores(*ready), whole

    assert_close(*jax.jit(chunked_and_whole)(support, query[:5]))


class Pixels(Backbone):
    """An image of 4 x 4 pixels is its own map, of 2 x 2 positions."""

    def __call__(self, images, training):
        return images.reshape(len(images), 2, 2, CHANNELS)


@pytest.mark.parametrize("case", OPTIONS)
def test_cached_equals_uncached(case):
    """Evaluation prepares a table of images once, and draws its episodes from that."""
    head, variables = subject(case).head, subject(case).variables
    encoder = Bound(Encoder(Pixels(), "map", 4), {})
    images = np.random.default_rng(0).integers(0, 256, (WAYS * SLOTS + QUERIES, 4, 4, 3), np.uint8)
    cached, plain = inference.embed(encoder, [Bound(head, variables), None], images)

    def drawn(table):
        tokens = jax.tree.map(lambda x: x[QUERIES:].reshape(WAYS, SLOTS, *x.shape[1:]), table)
        mask = episode()[0].mask[:, :, : positions(table, 1)]
        return Support(tokens, mask), jax.tree.map(lambda x: x[:QUERIES], table)

    from_cache = jax.jit(subject(case).scores)(*drawn(cached)).logits
    assert_close(from_cache, subject(case).logits(*drawn(plain)))


@pytest.mark.parametrize("case", OPTIONS)
def test_gradients_are_finite_on_blank_images(case):
    support, query = episode()
    blank = Support(np.zeros_like(support.tokens), support.mask)
    for images in ((blank, query), (support, 0 * query), (blank, 0 * query)):
        chex.assert_tree_all_finite(subject(case).loss_and_gradients(*images))
        chex.assert_tree_all_finite(subject(case).logits(*images))


@pytest.mark.parametrize("case", OPTIONS)
def test_padding_stays_out_of_training(case):
    support, query = episode()
    loss, (in_params, in_support, in_query) = subject(case).loss_and_gradients(support, query)
    assert not np.asarray(in_support)[~support.mask].any()
    assert np.any(in_query)
    zeroed_loss, gradients = subject(case).loss_and_gradients(with_padding(support, 0), query)
    assert_close((zeroed_loss, gradients), (loss, (in_params, in_support, in_query)))


@pytest.mark.parametrize("case", INDUCTIVE)
def test_a_step_against_the_gradient_lowers_the_loss(case):
    (support, query), evaluate = episode(), subject(case).gradients
    point = (subject(case).variables.get("params", {}), support.tokens, query)
    loss, gradients = jax.device_get(evaluate(*point, support.mask))
    rate = 0.01 / np.sqrt(sum(np.sum(leaf**2) for leaf in jax.tree.leaves(gradients)))
    moved = jax.tree.map(lambda x, gradient: x - rate * gradient, point, gradients)
    assert evaluate(*moved, support.mask)[0] < loss


class TestTransforms(chex.TestCase):
    def setUp(self):
        super().setUp()
        skip = flags.FLAGS["chex_skip_pmap_variant_if_single_device"]
        self.addCleanup(setattr, skip, "value", skip.value)
        skip.value = False

    @chex.variants(with_jit=True, with_pmap=True)
    def test_vmap_over_episodes_equals_one_at_a_time(self):
        episodes = [episode(seed) for seed in range(2)]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *episodes)
        for case in CASES:
            with self.subTest(case):
                mapped = self.variant(jax.vmap(subject(case).uncompiled_logits))
                expected = np.stack([subject(case).logits(*one) for one in episodes])
                assert_close(mapped(*stacked), expected)
