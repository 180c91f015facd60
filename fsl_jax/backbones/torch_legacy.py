"""The file format of PyTorch before 1.6, in which most of the papers' checkpoints were saved.

PyTorch's own weights-only loader has dropped it. A file is five pickles: a mark, a version, a note
on the machine, the content, and the names of its storages. Each storage follows, after its length.
"""

import argparse
import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fsl_jax.data.readers import pickles

MARK = pickle.dumps(0x1950A86A20F9469CFC6C, 2)[2:]  # after the protocol's two bytes
STORAGES = {"Float": "f4", "Double": "f8", "Half": "f2", "Long": "i8", "Int": "i4", "Byte": "u1"}


def _tensor(storage: np.ndarray, start: int, shape: Any, strides: Any, *_: Any) -> np.ndarray:
    """A view of a storage that is filled later. NumPy refuses one that reaches outside it."""
    if storage.dtype.kind not in "fiu":
        raise ValueError("a tensor holds numbers")
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, start * size, [s * size for s in strides])


class _Unpickler(pickles.Unpickler):
    allowed: ClassVar[dict[str, Any]] = pickles.ALLOWED | {
        **{f"torch.{name}Storage": np.dtype(f"<{code}") for name, code in STORAGES.items()},
        "torch._utils._rebuild_tensor": _tensor,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        "argparse.Namespace": argparse.Namespace,
    }
    storages: dict[str, np.ndarray]

    def persistent_load(self, described: Any) -> np.ndarray:
        _, dtype, name, _device, length, part = described
        whole = self.storages.setdefault(name, np.zeros(length, dtype))
        return whole if part is None else whole[part[1] : part[1] + part[2]]


def is_one(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2 + len(MARK)).endswith(MARK)


def load(path: Path) -> Any:
    """The content, with NumPy arrays for tensors."""
    storages: dict[str, np.ndarray] = {}
    with path.open("rb") as file:

        def unpickled() -> Any:
            unpickler = _Unpickler(file, encoding="latin1")
            unpickler.storages = storages
            return unpickler.load()

        *_, content, names = (unpickled() for _ in range(5))
        for name in names:
            storage, _length = storages[name], file.read(8)
            storage[:] = np.frombuffer(file.read(storage.nbytes), storage.dtype, len(storage))
    return content
