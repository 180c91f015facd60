"""Making a head's variables."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fsl_jax.errors import UserError
from fsl_jax.heads.base import Head
from fsl_jax.types import Support, Training, Variables


def init_variables(head: Head, key: Array, token_shape: tuple[int, ...]) -> Variables:
    """A head's variables for tokens [P, C]. They do not depend on the ways or shots."""
    tokens, labels = jnp.zeros((2, *token_shape)), jnp.arange(2)

    def every_step(head: Head) -> None:
        """A layer is made when it is first called, and some are called in training only."""
        unlabeled = tokens if head.semi_supervised() else None
        episode = head.prepare_episode(Support.full(tokens[:, None]), tokens, unlabeled)
        head(*episode)
        if head.trainable:
            head.global_tokens(tokens, head.loss(*episode, labels, Training(key))[1], labels)

    with nn.intercept_methods(_refusing_shared_names()):
        return dict(head.init({"params": key, "dropout": key}, method=every_step))


def variable_shapes(head: Head, token_shape: tuple[int, ...]) -> Variables:
    """As `init_variables`, without computing them. Empty for a head that has none."""
    return jax.eval_shape(lambda: init_variables(head, jax.random.key(0), token_shape))


def _refusing_shared_names() -> Callable[..., Any]:
    """Flax numbers unnamed layers anew in each compact method. Two would silently be one."""
    running: list[str] = []  # the head's compact methods that are under way
    owners: dict[tuple[str, ...], str] = {}

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, method = context.module, context.method_name
        if not module.path and hasattr(getattr(type(module), method, None), "compact"):
            running.append(method)
            try:
                return call(*args, **kwargs)
            finally:
                running.pop()
        unnamed = len(module.path) == 1 and module.name.startswith(f"{type(module).__name__}_")
        if unnamed and running:
            if module.variables and owners.get(module.path, running[-1]) != running[-1]:
                raise UserError(
                    f"The head's `{owners[module.path]}` and `{running[-1]}` each have a layer "
                    f'that Flax calls {module.name}. Give each its own name="...".'
                )
            owners.setdefault(module.path, running[-1])
        return call(*args, **kwargs)

    return intercept
