"""A Hugging Face `Dataset` where a DataFrame may stand. That library is never imported here."""

import sys
from typing import Any

from tunesemble.core.errors import InputError


def as_frame(source: Any, where: str = "data") -> Any:
    """A `Dataset` as a DataFrame, with class names in place of their numbers. Anything else stays."""
    datasets = sys.modules.get("datasets")
    if not hasattr(datasets, "IterableDatasetDict"):  # A user's own module may have that name.
        return source
    assert datasets is not None
    if isinstance(source, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, source))
        raise InputError(f"{where}: this holds several splits ({splits}). Give one, as in data['train'].")
    if isinstance(source, datasets.IterableDataset):
        raise InputError(f"{where}: a streamed dataset has no end to read to. Load it without streaming.")
    if not isinstance(source, datasets.Dataset):
        return source
    # Unlike `source.data`, a slice follows `select`, `filter` and `shuffle`.
    table = source.with_format("arrow")[:].replace_schema_metadata()
    frame = table.to_pandas(integer_object_nulls=True)  # As floats, the id 7 would become 7.0.
    for column, feature in source.features.items():
        if isinstance(classes := getattr(feature, "feature", feature), datasets.ClassLabel):
            names = dict(enumerate(classes.names))
            frame[column] = [_named(cell, names) for cell in table[column].to_pylist()]
    return frame


def _named(cell: Any, names: dict[int, str]) -> Any:
    """-1, which marks a row without a label, becomes blank."""
    if isinstance(cell, list):
        return [names[number] for number in cell if number in names]
    return names.get(cell)
