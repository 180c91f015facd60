"""Running out of memory, in words that a user can act on."""

import contextlib
import re
from collections.abc import Iterator

from fsl_jax.errors import UserError


@contextlib.contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    """XLA reports a full device with pages of buffers. Name the `settings` that help instead."""
    try:
        yield
    except UserError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # JAX raises either of the first two
        if not isinstance(error, MemoryError) and not re.search(
            "RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)
        ):
            raise
        gist = str(error).partition("\n")[0][:200].rstrip(".") or "on the host"
        raise UserError(f"Memory ran out ({gist}). {settings}") from error
