"""What a TPU would do, imitated on a CPU."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from fsl_jax.evaluation import episodes, inference
from fsl_jax.runtime import devices


@contextlib.contextmanager
def rounding():
    """Round to bfloat16 the float32 operands of each product that does not ask for more.

    It acts where a product is traced. A TPU's default precision is set too, which JAX's caches are
    keyed on, so that no trace from outside serves within it, or the other way round.
    """

    def rounded(primitive):
        bind = primitive.bind

        def imitated(*operands, precision, **options):
            if precision is None or set(precision) == {lax.Precision.DEFAULT}:
                operands = [
                    lax.reduce_precision(x, 8, 7) if x.dtype == jnp.float32 else x for x in operands
                ]
            return bind(*operands, precision=precision, **options)

        return mock.patch.object(primitive, "bind", imitated)

    as_a_tpu = jax.default_matmul_precision("bfloat16")
    with as_a_tpu, rounded(lax.dot_general_p), rounded(lax.conv_general_dilated_p):
        yield


def take_their_branches(monkeypatch):
    """In traced code and on the host, with none of the programs that were compiled for a CPU."""
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, cpu: default(*args))
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(episodes, "_predictor", episodes._predictor.__wrapped__)
    monkeypatch.setattr(inference, "_embedder", inference._embedder.__wrapped__)
