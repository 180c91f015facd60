"""The later heads against independent solutions: solvers, explicit matrices and plain loops."""

import itertools

import jax
import numpy as np
import pytest
from episodes import clustered, random_variables
from scipy import optimize, signal, special, stats

from fsl_jax import heads
from fsl_jax.types import Support, Training

SHOTS = [2, 5, 3]


def unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-9)


def relu(x):
    return np.maximum(x, 0)


class Case:
    """A head with random variables, on an episode of unequal shots."""

    def __init__(self, name, positions=1, channels=12, **options):
        tokens, self.query, self.labels = clustered(0, 3, 5, 2, positions, channels)
        real = np.arange(5) < np.array(SHOTS)[:, None]
        self.support = Support(tokens, np.repeat(real[..., None], positions, 2))
        self.classes = [own[:shots].astype(float) for own, shots in zip(tokens, SHOTS, strict=True)]
        self.x, self.y = np.concatenate(self.classes)[:, 0], np.eye(3).repeat(SHOTS, 0)
        self.q = self.query[:, 0].astype(float)
        self.head = heads.build(name, **options)
        self.variables = random_variables(self.head, (positions, channels))
        self.params = self.variables.get("params")

    def check(self, expected, unlabeled=None, tolerance=2e-4):
        head = self.head.bind(self.variables)
        ours = jax.jit(lambda *x: heads.score(head, *x).logits)(self.support, self.query, unlabeled)
        assert np.ptp(expected, axis=1).max() > 0.01
        np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())

    def loss(self, tokens):
        head = self.head.bind(self.variables)
        episode = head.prepare_episode(Support(tokens, self.support.mask), self.query)
        return head.loss(*episode, self.labels, Training(jax.random.key(0)))[0]

    def cross_entropy(self, logits):
        return -special.log_softmax(logits, 1)[np.arange(len(logits)), self.labels].mean()


def test_meta_baseline():
    case = Case("meta_baseline")
    means = np.array([own.mean((0, 1)) for own in case.classes])
    case.check(10 * np.exp(case.params["log_scale"]) * unit(case.q) @ unit(means).T)


@pytest.mark.parametrize(("channels", "cost"), [(12, 0.1), (4, 0.1), (12, 0.01)])
def test_metaoptnet_solves_crammer_and_singers_program(channels, cost):
    case = Case("metaoptnet", channels=channels, cost=cost, steps=1500)
    x, y = case.x, case.y

    def dual(flat):
        alpha = flat.reshape(y.shape)
        return ((x.T @ alpha) ** 2).sum() / 2 - (alpha * y).sum(), (x @ x.T @ alpha - y).ravel()

    solved = optimize.minimize(
        dual,
        np.zeros(y.size),
        jac=True,
        bounds=[(None, most) for most in cost * y.ravel()],
        constraints={"type": "eq", "fun": lambda flat: flat.reshape(y.shape).sum(1)},
        method="SLSQP",
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    expected = np.exp(case.params["log_scale"]) * case.q @ x.T @ solved.x.reshape(y.shape)
    case.check(expected, tolerance=2e-3)


@pytest.mark.parametrize("name", ["metaoptnet", "anil", "dsn", "frn"])
def test_the_gradient_through_an_inner_solution_is_that_of_finite_differences(name):
    case = Case(name)
    with jax.enable_x64():
        tokens = case.support.tokens.astype(float)
        step = 1e-5 * np.random.default_rng(0).normal(size=tokens.shape)
        case.query = 0.2 * case.query.astype(float)
        loss = jax.jit(jax.value_and_grad(case.loss))
        change = (loss(tokens + step)[0] - loss(tokens - step)[0]) / 2
        assert abs(change) > 1e-9
        assert np.sum(loss(tokens)[1] * step) == pytest.approx(float(change), rel=0.01)


def subspace_logits(case, dimensions, shifts=(0, 0, 0)):
    logits, bases = [], []
    for own, shift in zip(case.classes, shifts, strict=True):
        mean = own[:, 0].mean(0)
        basis = np.linalg.svd(own[:, 0] - mean)[2][: min(dimensions, len(own) - 1)]
        offset = case.q - mean - shift
        logits.append(-((offset - offset @ basis.T @ basis) ** 2).sum(1))
        bases.append(basis)
    return np.transpose(logits), bases


@pytest.mark.parametrize("dimensions", [2, 4])
def test_dsn_projects_as_the_svd_does(dimensions):
    case = Case("dsn", dimensions=dimensions, scale=0.1, separation_weight=1.0)
    logits, bases = subspace_logits(case, dimensions)
    case.check(0.1 * logits, tolerance=1e-3)
    separation = sum(((a @ b.T) ** 2).sum() for a, b in itertools.permutations(bases, 2))
    expected = case.cross_entropy(0.1 * logits) + separation
    assert jax.jit(case.loss)(case.support.tokens) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("distractor_class", [False, True])
def test_dsn_refines_its_means(distractor_class):
    case = Case("dsn", scale=0.1, distractor_class=distractor_class)
    others = clustered(0, 3, 1, 3, 1, 12, noise=2.0)[1]
    means = [own.mean((0, 1)) for own in case.classes]
    centres = means + [np.zeros(12)] * distractor_class
    members = special.softmax([-0.1 * ((others[:, 0] - c) ** 2).sum(1) for c in centres], 0)
    shifts = [
        (shots * mean + share @ others[:, 0]) / (shots + share.sum()) - mean
        for shots, mean, share in zip(SHOTS, means, members, strict=False)
    ]
    case.check(0.1 * subspace_logits(case, 4, shifts)[0], others, 1e-3)


def test_masked_soft_k_means():
    case = Case("masked_kmeans", scale=0.1)
    others, (hidden, out) = clustered(0, 3, 1, 3, 1, 12, noise=2.0)[1], case.params.values()
    distances = np.array([((others[:, 0] - own.mean((0, 1))) ** 2).sum(1) for own in case.classes])
    logits = []
    for own, d, share in zip(
        case.classes, distances, special.softmax(-0.1 * distances, 0), strict=True
    ):
        d = d / d.mean()
        statistics = np.array([d.min(), d.max(), d.var(), stats.skew(d), stats.kurtosis(d)])
        x = np.tanh(statistics @ hidden["kernel"] + hidden["bias"])
        beta, gamma = np.exp(x @ out["kernel"] + out["bias"])
        weights = share * special.expit(-gamma * (d - beta))
        mean = (own.sum((0, 1)) + weights @ others[:, 0]) / (len(own) + weights.sum())
        logits.append(-0.1 * ((case.q - mean) ** 2).sum(1))
    case.check(np.transpose(logits), others)


@pytest.mark.parametrize("channels", [6, 40])
def test_covamnet_uses_each_classs_covariance(channels):
    case = Case("covamnet", 4, channels)
    covariances = [np.cov(own.reshape(-1, channels).T) for own in case.classes]
    queries = case.query - case.query.mean(1, keepdims=True)
    weights = case.params["weights"] / 4
    case.check(np.array([[np.diag(q @ c @ q.T) @ weights for c in covariances] for q in queries]))


@pytest.mark.parametrize("channels", [6, 40])
def test_frn_reconstructs_by_least_squares(channels):
    case = Case("frn", 4, channels)
    alpha, rho, gamma = (np.exp(case.params[name]) for name in ("alpha", "beta", "log_scale"))

    def error(query, own):
        pool = own.reshape(-1, channels)
        penalty = np.sqrt(len(pool) / channels * alpha) * np.eye(len(pool))
        targets = np.vstack([query.T, np.zeros((len(pool), 4))])
        mixture = np.linalg.lstsq(np.vstack([pool.T, penalty]), targets)[0].T
        return ((rho * mixture @ pool - query) ** 2).sum(1).mean()

    case.check(np.array([[-gamma * error(q, own) for own in case.classes] for q in case.query]))


def test_renet_pair_by_pair():
    case = Case("renet", 9, 6, width=4, attention_temperature=0.5)

    def layer(path, collection="params"):
        found = case.variables[collection]
        for name in path.split("/"):
            found = found[name]
        return found

    def norm(x, path):
        own, statistics = layer(path), layer(path, "batch_stats")
        return (
            own["scale"] * (x - statistics["mean"]) / np.sqrt(statistics["var"] + 1e-5)
            + own["bias"]
        )

    def convolve(x, kernel, mode):
        """Over the first two axes of [H, W, ..., I]."""
        kernel = kernel.reshape(3, 3, *[1] * (x.ndim - 3), x.shape[-1], -1)
        sums = [
            sum(signal.correlate(x[..., i], kernel[..., i, o], mode) for i in range(x.shape[-1]))
            for o in range(kernel.shape[-1])
        ]
        return np.stack(sums, -1)

    def features(tokens):
        padded, cells = np.pad(unit(relu(tokens)).reshape(3, 3, 6), ((2, 2), (2, 2), (0, 0))), []
        for row, column in np.ndindex(3, 3):
            x = padded[row : row + 5, column : column + 5] * padded[row + 2, column + 2]
            x = relu(norm(x @ layer("self_correlation/reduce/kernel"), "self_correlation/bn0"))
            for i in (1, 2):
                x = convolve(x, layer(f"self_correlation/conv{i}/kernel"), "valid")
                x = relu(norm(x, f"self_correlation/bn{i}"))
            cells.append(
                norm(x[0, 0] @ layer("self_correlation/expand/kernel"), "self_correlation/bn3")
            )
        x = relu(tokens + layer("self_correlation/gate") * np.array(cells))
        return x - x.mean(1, keepdims=True)

    def matched(x):
        x = x.reshape(3, 3, 3, 3, 1)
        for name in ("matching_0", "matching_1"):
            x = relu(x) if name == "matching_1" else x
            x = relu(norm(convolve(x, layer(f"{name}/first"), "same"), f"{name}/first_bn"))
            x = convolve(x.transpose(2, 3, 0, 1, 4), layer(f"{name}/second"), "same")
            x = norm(x.transpose(2, 3, 0, 1, 4), f"{name}/second_bn")
            x = norm(x @ layer(f"{name}/project/kernel"), f"{name}/bn")
        return x.reshape(9, 9)

    def attended(own, query):
        a, b = (unit(relu(norm(x @ layer("reduce/kernel"), "bn"))) for x in (own, query))
        refined = matched(a @ b.T) + matched(b @ a.T).T
        standard = (
            (x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + 1e-5) for x in (refined, refined.T)
        )
        on_own, on_query = (special.softmax(x / 0.5, 0).sum(1) for x in standard)
        return on_own @ own, on_query @ query

    case.query = case.query[:1]
    query = features(case.query[0])
    pooled = [np.mean([attended(features(x), query) for x in own], 0) for own in case.classes]
    case.check(np.array([[unit(a) @ unit(b) / 0.2 for a, b in pooled]]))


def test_anil_takes_plain_gradient_steps():
    case = Case("anil", steps=3)
    weights, bias = np.zeros((12, 3)), np.zeros(3)
    for _ in range(3):
        error = (special.softmax(case.x @ weights + bias, 1) - case.y) / (3 * case.y @ SHOTS)[
            :, None
        ]
        weights, bias = weights - 0.1 * case.x.T @ error, bias - 0.1 * error.sum(0)
    case.check(case.q @ weights + bias)


def test_leo_encodes_relates_and_descends():
    case = Case("leo", latents=4, steps=2, fine_steps=2, learning_rate=0.3, fine_learning_rate=0.1)
    p, shares = case.params, case.y / SHOTS
    codes = case.x @ p["encoder"]
    pairs = np.array([[np.append(a, b) for b in codes] for a in codes])
    related = relu(relu(pairs @ p["relation0"]) @ p["relation1"]) @ p["relation2"]
    latents, decoder = (shares.T @ related.mean(1))[:, :4], p["decoder"][:, :12]

    def slope(weights):
        return (
            (special.softmax(case.x @ weights.T, 1) - case.y) * shares.sum(1)[:, None]
        ).T @ case.x

    for _ in range(2):
        latents = latents - 0.3 * p["latent_rates"] * (slope(latents @ decoder) @ decoder.T)
    weights = latents @ decoder
    for _ in range(2):
        weights = weights - 0.1 * p["fine_rates"] * slope(weights)
    case.check(case.q @ weights.T)


def test_tpn_is_the_limit_of_spreading_labels():
    case = Case("tpn", neighbours=5, alpha=0.9)
    hidden, out = case.params["hidden"], case.params["log_sigma"]
    x = np.vstack([case.x, case.q])
    x /= np.exp(relu(x @ hidden["kernel"] + hidden["bias"]) @ out["kernel"] + out["bias"])
    weights = np.exp(-((x[:, None] - x) ** 2).mean(2) / 2)
    near = stats.rankdata(-weights, axis=1) <= 5
    weights *= near | near.T
    spreading = weights / np.sqrt(np.outer(weights.sum(0), weights.sum(0)))
    scores = labels = np.vstack([case.y, np.zeros((6, 3))])
    for _ in range(300):
        scores = 0.9 * spreading @ scores + labels
    case.check(scores[-6:])


def test_alpha_tim_follows_the_slope_of_its_loss():
    case = Case(
        "alpha_tim",
        channels=4,
        steps=20,
        learning_rate=0.02,
        scale=2.0,
        alpha=3.0,
        alpha_from_5_shots=3.0,
    )
    x, query = unit(case.x), unit(case.q)

    def log_p(prototypes, vectors):
        return special.log_softmax(-((vectors[:, None] - prototypes.reshape(3, 4)) ** 2).sum(2), 1)

    def loss(prototypes):
        p = np.exp(log_p(prototypes, query))
        information = ((p**3).sum(1).mean() - (p.mean(0) ** 3).sum()) / 2
        return -(case.y / SHOTS * log_p(prototypes, x)).sum() / 3 - information

    point, first, second = (case.y.T @ x / np.array(SHOTS)[:, None]).ravel(), 0, 0
    for step in range(1, 21):
        slope = optimize.approx_fprime(point, loss)
        first, second = 0.9 * first + 0.1 * slope, 0.999 * second + 0.001 * slope**2
        point = point - 0.02 * first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.999**step))
    case.check(-((query[:, None] - point.reshape(3, 4)) ** 2).sum(2), tolerance=1e-3)
