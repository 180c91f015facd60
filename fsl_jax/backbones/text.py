"""SigLIP's text tower: sentences -> vectors that lie near those of the photos they describe."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import Array

from fsl_jax import ops
from fsl_jax.backbones import architectures, hub, tensors
from fsl_jax.backbones.transformer import Transformer
from fsl_jax.errors import UserError
from fsl_jax.layers import Dense
from fsl_jax.runtime import precision
from fsl_jax.runtime.console import progress

TOKENIZER = "tokenizer.json"
WORDS = "text_model.embeddings.token_embedding.weight"
SENTENCES_PER_CALL = 8


class TextTower(Transformer):
    """The embeddings of a sentence's tokens [B, T, C] -> a unit vector [B, projection]."""

    layer_scale: bool = False
    length: int = 64
    projection: int = 768

    @nn.compact
    def __call__(self, words: Array, training: Any = None) -> Array:
        shape = (self.length, self.width)
        x = words + self.param("embeddings.position_embeddings", nn.initializers.zeros, shape)
        last = self.encode(x)[0][:, -1]
        return ops.normalize(Dense(self.projection, self.dtype, name="head")(last))


def embed(source: str, sentences: Sequence[str], dtype: Any) -> np.ndarray:
    """[sentences, C], scaled so that their products with a photo's unit vector are logits."""
    tower = TextTower(dtype, **architectures.text_options(source))
    tokens, stored = _tokens(source, sentences, tower.length), hub.Tensors(source)
    like = jax.ShapeDtypeStruct((1, tower.length, tower.width), np.float32)
    variables = jax.device_put(tensors.variables(source, tower, like, tensors.SIGLIP_TEXT))
    vectors = []
    with progress("names", len(tokens), "name") as bar:
        for start in range(0, len(tokens), SENTENCES_PER_CALL):
            own = tokens.take(np.arange(start, start + SENTENCES_PER_CALL), 0, mode="clip")
            # The table of all words is most of the file, and only these rows of it are read.
            vectors.append(np.asarray(_apply(tower, variables, stored.rows(WORDS, own))))
            bar.update(min(SENTENCES_PER_CALL, len(tokens) - start))
    return np.concatenate(vectors)[: len(tokens)] * np.exp(np.float32(stored["logit_scale"]))


@functools.partial(jax.jit, static_argnums=0)
@precision.exact
def _apply(tower: TextTower, variables: Any, words: Array) -> Any:
    return tower.apply(variables, words)


def _tokens(source: str, sentences: Sequence[str], length: int) -> np.ndarray:
    """As in training: in lower case, and padded, with no mask. The last place is read."""
    from tokenizers import Tokenizer

    path, padding = hub.locate(source, TOKENIZER), hub.description(source, "tokenizer_config.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises no narrower type
        raise UserError(f"{path} is damaged ({error}). Download it again.") from error
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(padding["pad_token"]))
    return np.array([own.ids for own in tokenizer.encode_batch([s.lower() for s in sentences])])
