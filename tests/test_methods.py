"""What is particular to each comparison method. test_heads.py holds what all heads share."""

import itertools

import jax
import numpy as np
import pytest
from episodes import PARAMETER_FREE, clustered, random_variables
from scipy import optimize, special
from sklearn import linear_model, preprocessing

from fsl_jax import heads
from fsl_jax.errors import UserError
from fsl_jax.ops.transport import sinkhorn
from fsl_jax.types import Support, Training


def logits(name, support, query, **options):
    head = heads.build(name, **options).bind({})
    return np.asarray(jax.jit(lambda *x: heads.score(head, *x).logits)(support, query))


def with_shots(tokens, shots):
    real = np.arange(tokens.shape[1]) < np.array(shots)[:, None]
    return Support(tokens, np.broadcast_to(real[..., None], tokens.shape[:3]))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize("channels", [8, 40], ids=["primal", "dual"])
class TestLinearHeads:
    @pytest.fixture
    def problem(self, channels):
        tokens, query, _ = clustered(0, 4, 6, 2, 1, channels)
        support = with_shots(tokens, [1, 6, 3, 2])
        return support, query, unit(tokens[support.mask]), np.nonzero(support.mask)[0]

    def test_ridge_is_scikit_learns_with_balanced_classes(self, problem):
        support, query, x, y = problem
        weights = len(y) / 4 / np.bincount(y)[y]
        fitted = linear_model.Ridge(alpha=0.5).fit(x, np.eye(4)[y], weights)
        ours = logits("ridge", support, query, penalty=0.5, scale=1.0)
        np.testing.assert_allclose(ours + 1 / 4, fitted.predict(unit(query[:, 0])), atol=1e-4)

    @pytest.mark.parametrize("most_logits", [28, 10**6])
    def test_logistic_reaches_the_minimum_of_its_loss(self, problem, most_logits, monkeypatch):
        monkeypatch.setattr("fsl_jax.heads.logistic.MOST_LOGITS", most_logits)
        jax.clear_caches()
        support, query, x, y = problem
        weights = len(y) / 4 / np.bincount(y)[y]
        centre = (
            preprocessing.StandardScaler(with_std=False).fit(x, sample_weight=weights).transform
        )
        x = centre(x.astype(float))

        def loss(kernel):
            log_p = special.log_softmax(x @ kernel.reshape(-1, 4), -1)
            return 0.1 / 2 * kernel @ kernel - weights @ log_p[np.arange(len(y)), y]

        kernel = optimize.minimize(loss, np.zeros(4 * x.shape[1])).x.reshape(-1, 4)
        ours = logits("logistic", support, query, penalty=0.1, scale=1.0)
        np.testing.assert_allclose(ours, centre(unit(query[:, 0])) @ kernel, atol=5e-3)


@pytest.mark.parametrize("name", ["ridge", "logistic", "simpleshot", "matching", "deepemd", "tim"])
def test_a_class_gains_nothing_from_copies_of_its_example(name):
    tokens, query, _ = clustered(0, 3, 1, 3, 4, 16)
    copies = np.repeat(tokens, 8, 1)
    first, last = (logits(name, with_shots(copies, s), query) for s in ([8, 1, 1], [1, 1, 8]))
    np.testing.assert_allclose(first, last, atol=5e-3)


@pytest.mark.parametrize("name", PARAMETER_FREE)
def test_defaults_suit_signed_and_rectified_features_of_any_scale(name):
    head = heads.build(name).bind({})
    score = jax.jit(lambda *episode: heads.score(head, *episode).logits)
    tokens, query, labels = clustered(0, 5, 2, 4, 4, 48, noise=2.0)
    for scale, floor in itertools.product((0.1, 30), (0, -np.inf)):
        support, scaled = (scale * np.maximum(x, floor) for x in (tokens, query))
        assert np.mean(score(Support.full(support), scaled).argmax(-1) == labels) >= 0.9


@pytest.mark.parametrize("name", ["tim", "pt_map"])
def test_transduction_beats_prototypes_where_the_queries_cluster(name):
    drawn = [clustered(seed, 5, 1, 15, 1, 32, noise=1.8) for seed in range(20)]
    tokens, query, labels = map(np.stack, zip(*drawn, strict=True))

    def accuracy(head):
        score = jax.vmap(lambda own, query: heads.score(head, Support.full(own), query).logits)
        return np.mean(jax.jit(score)(tokens, query).argmax(-1) == labels)

    assert (
        accuracy(heads.build(name).bind({})) > accuracy(heads.build("simpleshot").bind({})) + 0.05
    )


def test_pt_map_refuses_fewer_queries_than_classes():
    tokens, query, _ = clustered(0, 3, 1, 1, 1, 8)
    with pytest.raises(UserError, match="more queries"):
        logits("pt_map", Support.full(tokens), query[:1])


@pytest.mark.parametrize("neighbours", [1, 3, 6])
def test_dn4_averages_the_nearest_descriptors(neighbours):
    tokens, query, _ = clustered(0, 3, 3, 2, 4, 8)
    tokens[1, 1] = tokens[1, 0]  # ties
    shots = [1, 2, 3]  # the first class has fewer than 6 descriptors
    expected = np.empty((len(query), 3))
    for n, count in enumerate(shots):
        similarity = unit(query) @ unit(tokens[n, :count]).reshape(-1, 8).T
        expected[:, n] = np.sort(similarity)[..., -neighbours:].mean((1, 2))
    ours = logits("dn4", with_shots(tokens, shots), query, neighbours=neighbours, scale=1.0)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def best_transport(similarity, supply, demand):
    """The exact optimum, by linear programming."""
    rows, columns = np.eye(len(supply)), np.eye(len(demand))
    sums = np.concatenate([np.repeat(rows, len(demand), 1), np.tile(columns, len(supply))])
    return -optimize.linprog(-similarity.ravel(), A_eq=sums, b_eq=np.r_[supply, demand]).fun


def test_deepemd_approaches_the_exact_earth_movers_distance():
    tokens, query, _ = clustered(0, 3, 1, 2, 4, 16)
    tokens, query = np.maximum(tokens, 0), np.maximum(query, 0)
    exact = np.empty((len(query), 3))
    for q, n in np.ndindex(exact.shape):
        a, b = query[q].astype(float), tokens[n, 0].astype(float)
        supply, demand = a @ b.mean(0) + 1e-3, b @ a.mean(0) + 1e-3
        exact[q, n] = best_transport(
            np.corrcoef(a, b)[:4, 4:], supply / supply.sum(), demand / demand.sum()
        )
    support = Support.full(tokens)
    np.testing.assert_allclose(logits("deepemd", support, query, scale=1.0), exact, atol=0.04)
    sharp = logits("deepemd", support, query, scale=1.0, sharpness=50.0, sinkhorn_steps=500)
    np.testing.assert_allclose(sharp, exact, atol=5e-3)


def test_sinkhorn_meets_its_marginals_even_where_the_kernel_underflows():
    rng = np.random.default_rng(0)
    costs = rng.normal(size=(6, 3, 5)).astype(np.float32)
    costs[:, 0, 0] += 500
    supply, demand = (rng.dirichlet(np.ones(size), 5).T for size in (6, 3))
    solve = jax.vmap(lambda *problem: sinkhorn(*problem, 200), -1, -1)
    plan, _ = jax.jit(solve)(-costs.swapaxes(0, 1), supply, demand)
    np.testing.assert_allclose(plan.sum(0), supply, atol=1e-5)
    np.testing.assert_allclose(plan.sum(1), demand, atol=1e-5)


def test_feat_adapts_each_class_apart_in_its_contrastive_term():
    tokens, query, labels = clustered(0, 3, 2, 2, 1, 8)
    head = heads.build("feat", dropout=0.0, temperature=8.0, contrastive_weight=0.5)
    variables = random_variables(head, (1, 8))
    classes = np.concatenate([tokens[:, :, 0], query.reshape(3, 2, 8)], 1)

    @jax.jit
    def run():
        bound = head.bind(variables)
        centres = [bound.adapt(members, np.True_, None).mean(0) for members in classes]
        episode = bound.prepare_episode(Support.full(tokens), query)
        return centres, *bound.loss(*episode, labels, Training(jax.random.key(0)))

    centres, loss, scores = jax.device_get(run())
    log_p = special.log_softmax(-np.square(classes[:, :, None] - centres).sum(-1) / 8, -1)
    plain = -special.log_softmax(scores.logits, -1)[np.arange(6), labels].mean()
    assert loss == pytest.approx(plain - 0.5 * np.einsum("nin->ni", log_p).mean(), rel=1e-4)
