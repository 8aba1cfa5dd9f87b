"""A model's weights as a file of what was trained, which names a file for each frozen layer."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from safetensors.torch import load, save
from torch import Tensor

from tunesemble.core.config.exported import FROZEN
from tunesemble.core.models.model import Model


def split_weights(weights: Mapping[str, Tensor], model: Model) -> tuple[bytes, dict[str, bytes]]:
    """The first file; and the others by digest, lowest first. So its checksum vouches for them too."""
    parts: defaultdict[int | None, dict[str, Tensor]] = defaultdict(dict)
    for name, value in weights.items():
        parts[model.frozen_depth(name)][name] = value
    files = (save(parts[depth]) for depth in sorted(depth for depth in parts if depth is not None))
    frozen = {hashlib.sha256(data).hexdigest()[:16]: data for data in files}
    return save(parts[None], {FROZEN: " ".join(frozen)} if frozen else None), frozen


def join_weights(files: Iterable[bytes]) -> dict[str, Tensor]:
    return {name: value for data in files for name, value in load(data).items()}
