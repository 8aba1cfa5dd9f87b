"""Reads a pytorch_model.bin from before torch 1.6, which torch itself now loads only by running its pickle.

Many encoders on the hub have no other weights. The file is five pickles, then each storage's bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorsOnly(pickle.Unpickler):
    """Imports nothing. The few names that tensors need get stand-ins, and any other is refused."""

    def __init__(self, file: IO[bytes], storages: dict[str, Tensor]) -> None:
        super().__init__(file)
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in DTYPES:
            return name
        if (module, name) == ("collections", "OrderedDict"):
            return lambda items=(): OrderedDict(items)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")

    def persistent_load(self, storage: Any) -> Tensor:
        _, kind, key, _, size, _ = storage
        return self.storages.setdefault(key, torch.empty(size, dtype=DTYPES[kind]))


def read_legacy_bin(path: Path) -> dict[str, Tensor]:
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        _magic, _version, _system, tensors, keys = (_TensorsOnly(file, storages).load() for _ in range(5))
        for key in keys:
            storage = storages.pop(key)
            size = int.from_bytes(file.read(8), "little")
            if (
                size != len(storage)
                or file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes
            ):
                raise pickle.UnpicklingError("a tensor is cut short")
    if storages:
        raise pickle.UnpicklingError("a tensor has no values")
    return tensors
