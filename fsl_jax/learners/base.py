"""The contract of a learner: a head that runs the backbone's last blocks itself.

Its tokens are what enters the first block that it adapts, so evaluation still caches the blocks
before that one. Everything that takes a head takes a learner too.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from fsl_jax.backbones.base import BLOCKS
from fsl_jax.heads.base import Head, check_episode, without_absent
from fsl_jax.heads.linear import Linear
from fsl_jax.options import option
from fsl_jax.types import Features, Scores, Support, Training, Variables

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A backbone from its block `first` on, at inference. Without a backbone, there are none."""

    backbone: nn.Module | None = None
    first: int = 0
    cached: frozenset[str] = frozenset()  # the names of the layers before them
    unroll: bool = False  # whether an inner loop around them must be unrolled

    def variables(self, encoder: Variables) -> Variables:
        """Their part of the encoder's variables."""
        return {
            name: {k: v for k, v in collection["backbone"].items() if k not in self.cached}
            for name, collection in encoder.items()
        }

    def init(self, key: Array, tokens: Array) -> Variables:
        return dict(self.backbone.init(key, *self._arguments(tokens))) if self.backbone else {}

    def __call__(self, variables: Variables, tokens: Array) -> Array:
        """Tokens [B, P, C] -> vectors [B, C']."""
        if not self.backbone:
            return tokens.mean(1)
        result: Any = self.backbone.apply(variables, *self._arguments(tokens))
        if isinstance(result, Features):
            return result.vector.astype(jnp.float32)
        return result.astype(jnp.float32).mean((1, 2))

    def _arguments(self, tokens: Array) -> tuple[Any, ...]:
        side = math.isqrt(tokens.shape[1])
        maps = tokens.reshape(len(tokens), side, side, -1)
        return (maps, None, range(self.first, BLOCKS)) if self.first else (maps, None)


class Adapted(NamedTuple):
    params: Params  # of the blocks
    classifier: Linear
    support: Support


class Learner(Head):
    """A method whose features depend on the support. It defines `adapt`.

    BatchNorm keeps its running statistics in the adapted blocks, so no image affects another.

    Attributes:
        cached_blocks: How many of the backbone's four blocks it leaves alone.
        blocks: The others. The model sets this, and gives their variables as the collection
            `blocks`. Their gradient reaches the encoder's weights, which are what is trained.
    """

    feature_kinds: ClassVar[tuple[str, ...]] = ("vector",)

    cached_blocks: int = option(0, 0, BLOCKS - 1)
    blocks: Blocks = Blocks()

    def adapt(self, params: Params, support: Support) -> tuple[Params, Linear]:
        """The blocks' parameters for this support, and a classifier of what they `embed`."""
        raise NotImplementedError

    def fit(self, support: Support) -> Adapted:
        support = Support(jnp.where(support.mask[..., None], support.tokens, 0), support.mask)
        return Adapted(*self.adapt(self.block_params(support.tokens), support), support)

    def __call__(self, state: Adapted, query: Array, training: Training | None = None) -> Scores:
        check_episode(state, query, Adapted)
        logits = state.classifier(self.embed(state.params, query))
        return Scores(without_absent(logits, state.support.present), {})

    def global_tokens(self, query: Array, scores: Scores, labels: Array) -> Array:
        return self.unadapted(query)

    def unadapted(self, tokens: Array) -> Array:
        """[B, P, C] -> the tokens [B, 1, C'] that a head without an inner loop would get."""
        return self.blocks(self._block_variables(tokens), tokens)[:, None]

    @nn.nowrap
    def block_params(self, tokens: Array) -> Params:
        return dict(self._block_variables(tokens).get("params", {}))

    @nn.nowrap
    def embed(self, params: Params, tokens: Array) -> Array:
        """Tokens [..., P, C] -> vectors [..., C'], by the blocks with these parameters."""
        variables = {**self._block_variables(tokens), "params": params}
        return self.blocks(variables, _flat(tokens)).reshape(*tokens.shape[:-2], -1)

    @nn.nowrap
    def embedded(self, params: Params, support: Support) -> Support:
        """The same of a support, as [N, S, 1, C']."""
        vectors = self.embed(params, support.tokens)
        return Support(vectors[:, :, None], support.mask.any(-1, keepdims=True))

    @nn.nowrap
    def _block_variables(self, tokens: Array) -> Variables:
        if self.is_initializing():  # only their shapes matter
            return self.blocks.init(jax.random.key(0), _flat(tokens))
        return dict(self.variables.get("blocks", {}))


def with_blocks(head: Head, variables: Variables, encoder: Variables) -> Variables:
    """The variables to run any head with, given its own and the encoder's."""
    if isinstance(head, Learner) and head.blocks.backbone:
        return {**variables, "blocks": head.blocks.variables(encoder)}
    return variables


def _flat(tokens: Array) -> Array:
    return lax.collapse(tokens, 0, tokens.ndim - 2)
