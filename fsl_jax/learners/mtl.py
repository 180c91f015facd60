"""Meta-transfer learning (Sun et al., 2019): scale and shift the frozen, pre-trained weights."""

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from fsl_jax.heads.anil import Trained, last_layer
from fsl_jax.heads.base import Vectors, check_episode, without_absent
from fsl_jax.learners.base import Learner
from fsl_jax.options import option
from fsl_jax.types import Scores, Support, Training


class MTL(Learner):
    """Only its classifier depends on the support, so `prepare` can run all of the blocks."""

    steps: int = option(100, 1, 100_000)
    learning_rate: float = option(0.01)

    @nn.compact
    def prepare(self, tokens: Array) -> Vectors:
        """Eq. 6: a scale for each 3 x 3 filter of a kernel, and a shift for each bias."""
        params = flatten_dict(lax.stop_gradient(self.block_params(tokens)))
        for path, value in params.items():
            if path[-1] == "kernel":
                params[path] *= self.param(".".join(path), nn.initializers.ones, value.shape[-2:])
            elif path[-1] == "bias":
                params[path] += self.param(".".join(path), nn.initializers.zeros, value.shape)
        return Vectors(self.embed(unflatten_dict(params), tokens)[..., None, :])

    def fit(self, support: Support) -> Trained:  # type: ignore[override]
        plain = Support(support.tokens.vectors, support.mask)
        return Trained(last_layer(plain, self.steps, self.learning_rate), support.present)

    def __call__(  # type: ignore[override]
        self, state: Trained, query: Vectors, training: Training | None = None
    ) -> Scores:
        check_episode(state, query, Trained)
        return Scores(without_absent(state.classifier(query.vectors[:, 0]), state.present), {})
