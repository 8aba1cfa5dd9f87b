"""The checksum that export.json holds of the rest of itself."""

import hashlib
import json
from typing import Any


def json_checksum(content: Any, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=sort_keys).encode()).hexdigest()
