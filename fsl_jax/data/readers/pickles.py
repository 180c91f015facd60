"""Reading pickles without running them."""

import collections
import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fsl_jax.data.readers.listing import check_download
from fsl_jax.errors import UserError

# What a pickle may call. Stand-ins keep it from NumPy's raw constructors and Python's codecs.
ALLOWED: dict[str, Any] = {
    "numpy.ndarray": None,  # only ever the first argument of _reconstruct
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: np.frombuffer(
        data, dtype
    ).reshape(shape, order=order),
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 holds bytes
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    **{f"builtins.{kind.__name__}": kind for kind in (list, dict, set, frozenset)},
    "builtins.bytes": lambda: b"",
}


class Unpickler(pickle.Unpickler):
    """Raises a `UserError` with the name of anything that is not `allowed`."""

    allowed: ClassVar[dict[str, Any]] = ALLOWED

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        if known not in self.allowed:
            raise UserError(f"{module}.{name}")
        return self.allowed[known]


def load(path: Path) -> Any:
    """Arrays and plain containers only. The keys of an outermost dict come as str."""
    check_download(path)
    try:
        with path.open("rb") as file:
            # As bytes, Python 2's strings become arrays without a second copy in memory.
            content = Unpickler(file, encoding="bytes").load()
    except UserError as call:
        raise UserError(
            f"{path} would call {call}, and was not loaded: a pickle may hold only NumPy arrays "
            "and plain containers. Use another copy of the data."
        ) from None
    except MemoryError:
        raise UserError(f"{path} does not fit in memory. Use the data as image files.") from None
    except Exception as error:  # a damaged pickle can raise nearly any type
        raise UserError(f"{path} is cut off or damaged ({error}). Fetch it again.") from None
    return {text(k): v for k, v in content.items()} if isinstance(content, dict) else content


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
