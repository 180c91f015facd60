"""Layers that give the same result however a step is divided over devices and episodes."""

from fsl_jax.layers.batch_norm import BatchNorm
from fsl_jax.layers.convolution import Conv
from fsl_jax.layers.dense import Dense
from fsl_jax.layers.dropping import drop_block
from fsl_jax.layers.pooling import max_pool

__all__ = ["BatchNorm", "Conv", "Dense", "drop_block", "max_pool"]
