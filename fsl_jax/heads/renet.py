"""RENet (Kang et al., 2021): self-correlation within a map, and cross-correlation of two."""

import functools
import math
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fsl_jax import ops
from fsl_jax.heads.base import Fitted, Head, check_episode, without_absent
from fsl_jax.layers import BatchNorm
from fsl_jax.options import option
from fsl_jax.types import Scores, Training

WINDOW, MATCHING_WIDTH = 5, 16
CORRELATIONS_AT_ONCE = 2**15  # at inference, so that their 16 channels stay in a CPU's cache


def neighbours(positions: int, size: int) -> np.ndarray:
    """[P, size^2]: the cells around each cell of a square map. Those outside it are P."""
    side, reach = math.isqrt(positions), size // 2
    cells = np.pad(np.arange(positions).reshape(side, side), reach, constant_values=positions)
    return np.lib.stride_tricks.sliding_window_view(cells, (size, size)).reshape(positions, -1)


class SelfCorrelation(nn.Module):
    """Section 4.2: maps [B, P, C] -> the same, with the pattern of each cell's surroundings."""

    width: int

    @nn.compact
    def __call__(self, maps: Array, training: Training | None) -> Array:
        unit = ops.normalize(nn.relu(maps))
        around = jnp.pad(unit, ((0, 0), (0, 1), (0, 0)))[:, neighbours(maps.shape[1], WINDOW)]
        x = nn.Dense(self.width, use_bias=False, name="reduce")(unit[:, :, None] * around)
        x = nn.relu(BatchNorm(name="bn0")(x, training))
        for i, side in enumerate((WINDOW, WINDOW - 2), 1):  # unpadded, so 5 x 5 becomes 1 x 1
            inner = neighbours(side**2, 3).reshape(side, side, 9)[1:-1, 1:-1].reshape(-1, 9)
            x = nn.Dense(self.width, use_bias=False, name=f"conv{i}")(
                lax.collapse(x[:, :, inner], 3)
            )
            x = nn.relu(BatchNorm(name=f"bn{i}")(x, training))
        x = nn.Dense(maps.shape[2], use_bias=False, name="expand")(x[:, :, 0])
        # From zero, so that training starts at the pre-trained backbone's own features.
        gate = self.param("gate", nn.initializers.zeros, maps.shape[2:])
        return nn.relu(maps + gate * BatchNorm(name="bn3")(x, training))


class Matching(nn.Module):
    """A 4D convolution, as a 3 x 3 one over each of two maps: [B, P, P, I] -> [B, P, P, width]."""

    width: int

    @nn.compact
    def __call__(self, x: Array, training: Training | None) -> Array:
        positions, channels = x.shape[2:]
        taps = np.eye(positions + 1, dtype=np.float32)[neighbours(positions, 3), :-1]  # [P, 9, P]

        def over_last_map(x: Array, name: str) -> Array:
            """On so small a map, one dense product is faster than a convolution."""
            kernel = self.param(name, nn.initializers.lecun_normal(), (9, channels, channels))
            dense = jnp.einsum("ptj,tio->jipo", taps, kernel).reshape(positions * channels, -1)
            return BatchNorm(name=f"{name}_bn")(
                (lax.collapse(x, 2) @ dense).reshape(x.shape), training
            )

        x = over_last_map(
            nn.relu(over_last_map(x.swapaxes(1, 2), "first")).swapaxes(1, 2), "second"
        )
        x = nn.Dense(self.width, use_bias=False, name="project")(x)
        return BatchNorm(name="bn")(x, training)


class Maps(NamedTuple):
    plain: Array  # [..., P, C]; training starts again from these, for BatchNorm's sake
    features: Array  # [..., P, C], after the self-correlation
    reduced: Array  # [..., P, width], of unit length


class RENet(Head):
    feature_kinds: ClassVar[tuple[str, ...]] = ("map",)

    width: int = option(64, 1, 65_536)
    temperature: float = option(0.2, least=1e-6)  # of the cosines: the paper's tau
    attention_temperature: float = option(5.0, least=1e-6)  # the paper's gamma

    def setup(self) -> None:
        self.self_correlation = SelfCorrelation(self.width)
        self.reduce, self.bn = nn.Dense(self.width, use_bias=False), BatchNorm()
        self.matching = [Matching(MATCHING_WIDTH), Matching(1)]

    def prepare(self, tokens: Array, training: Training | None = None) -> Maps:
        x = self.self_correlation(tokens.reshape(-1, *tokens.shape[-2:]), training)
        x -= x.mean(-1, keepdims=True)
        reduced = ops.normalize(nn.relu(self.bn(self.reduce(x), training)))
        return Maps(tokens, x.reshape(tokens.shape), reduced.reshape(*tokens.shape[:-1], -1))

    def __call__(self, state: Fitted, query: Maps, training: Training | None = None) -> Scores:
        check_episode(state, query)
        support, real = Maps(*(lax.collapse(x, 0, 2) for x in state.tokens)), state.mask.any(-1)
        if training is None and not self.is_initializing():
            on_support, on_query = self._attend_in_turn(support.reduced, query.reduced)
        else:
            support, query, of_pairs = self._prepared_together(support, query, real, training)
            on_support, on_query = self._attend(support.reduced, query.reduced, of_pairs)
        # Eq. 5, and the mean over each class's shots.
        shares = (real / jnp.maximum(real.sum(1, keepdims=True), 1))[..., None]
        on_support, on_query = (
            x.reshape(len(x), *real.shape, -1) * shares for x in (on_support, on_query)
        )
        features = support.features.reshape(state.tokens.features.shape)
        of_class = jnp.einsum("qnsp,nspc->qnc", on_support, features)
        of_query = jnp.einsum("qnp,qpc->qnc", on_query.sum(2), query.features)
        logits = ops.paired_cosine(of_class, of_query) / self.temperature
        return Scores(without_absent(logits, state.present), {"attention": on_query.sum(2)})

    def _prepared_together(
        self, support: Maps, query: Maps, real: Array, training: Training | None
    ) -> tuple[Maps, Maps, Training | None]:
        """BatchNorm must span both sides, and leave out the padding: of images, then of pairs."""
        if training is None:
            return support, query, None
        counted = real.ravel() & (True if training.real is None else training.real)
        images = jnp.append(counted, jnp.full(len(query.plain), counted.any()))
        tokens = jnp.concatenate([support.plain, query.plain])
        both = self.prepare(tokens, training.replace(real=images))
        support, query = map(
            Maps._make, zip(*(jnp.split(x, [real.size]) for x in both), strict=True)
        )
        return support, query, training.replace(real=jnp.tile(counted, 2 * len(query.plain)))

    def _attend_in_turn(self, support: Array, query: Array) -> list[Array]:
        attend = functools.partial(self.clone().apply, self.variables, support, method="_attend")
        size = max(CORRELATIONS_AT_ONCE // (len(support) * support.shape[1] ** 2), 1)
        return [x[:, 0] for x in lax.map(attend, query[:, None], batch_size=size)]

    def _attend(
        self, support: Array, query: Array, training: Training | None = None
    ) -> list[Array]:
        """Eq. 3 and 4: the attention [Q, NS, P] on the support's cells, and that on the query's."""
        correlation = lax.collapse(jnp.einsum("mic,qjc->qmij", support, query), 0, 2)
        x = jnp.concatenate([correlation, correlation.mT])[..., None]
        x = self.matching[1](nn.relu(self.matching[0](x, training)), training)
        forward, backward = jnp.split(x.reshape(-1, len(support), *x.shape[1:3]), 2)
        refined = forward + backward.mT

        def on_columns(x: Array) -> Array:
            variance = x.var(-1, ddof=int(x.shape[-1] > 1), keepdims=True)
            return nn.softmax(x * lax.rsqrt(variance + 1e-5) / self.attention_temperature).mean(-2)

        return [on_columns(refined.mT), on_columns(refined)]
