"""JSON Lines, and files that are one JSON array of objects."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

import pandas as pd

from tunesemble.core.config.sources import fold
from tunesemble.core.data.tables.columns import Columns, is_flat_list, list_as_text
from tunesemble.core.data.tables.rows import Row, TextFile, to_chunks
from tunesemble.core.errors import InputError

# Numbers stay as written, so that the id 1.10 or a 20-digit one survives.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode
_START = re.compile(r"""\s*(\[\s*)?\{\s*["'}]|\s*\[\s*(\[\s*["0-9]|"|\]\s*$)""")
_ROW_SHAPE = 'an object such as {"text": ..., "label": ...}'
MOST_LISTED = 100  # a longer list is tokens or an embedding, not labels

Objects = Iterable[tuple[int, dict[str, Any]]]  # each with its line, or its place in the array


def is_json(head: list[str]) -> bool:
    has_object = any(line.startswith('{"') and line.rstrip().endswith("}") for line in head[:2])
    return has_object or bool(_START.match("".join(head)))


def _could_be_labels(value: Any) -> bool:
    return len(value) <= MOST_LISTED and is_flat_list(value)


class JsonTable:
    def __init__(self, text: TextFile) -> None:
        self.text, self.name = text, text.name
        self.is_array = "".join(text.head).lstrip().startswith("[")
        self.unit = "item" if self.is_array else "line"
        # The objects whose keys count as columns: all of an array's, since it is in memory anyway.
        self.known = list(self._items() if self.is_array else self._lines(text.head))
        if len(self.known) == 1 and not self.is_array:
            self._refuse_nested(self.known[0][1])

    def names(self, familiar: Collection[str]) -> list[str]:
        cells = [cell for _, record in self.known for cell in record.items()]
        nested = {
            key for key, value in cells if isinstance(value, list | dict) and not _could_be_labels(value)
        }
        return list({fold(key): key for key, _ in cells if key not in nested}.values())

    def chunks(self, columns: Columns, chunk_rows: int) -> Iterator[pd.DataFrame]:
        if not self.known:
            return iter(())
        keys = {fold(key): key for key in dict.fromkeys(key for _, record in self.known for key in record)}
        present = list(columns.find(list(keys.values()), self.name))
        objects = self.known if self.is_array else self._lines(self.text.lines())
        positions = {column: i for i, column in enumerate(present)}
        return to_chunks(self._rows(objects, present, columns), positions, self.unit, chunk_rows)

    def _rows(self, objects: Objects, present: list[str], columns: Columns) -> Iterator[Row]:
        positions_in = cache(lambda keys: Columns((), present).find(keys, self.name))
        for place, record in objects:
            values = list(record.values())
            cells = dict.fromkeys(present, "")
            for column, i in positions_in(tuple(record)).items():
                if isinstance(values[i], list | dict):
                    values[i] = list_as_text(values[i], column, columns, f"{self.name}, {self.unit} {place}")
                if values[i] is not None:
                    # JSON can spell half of an emoji, which no tokenizer accepts.
                    cells[column] = str(values[i]).encode(errors="replace").decode()
            yield Row(place, place, list(cells.values()))

    def _items(self) -> Objects:
        for place, item in enumerate(self._whole(), 1):
            if not isinstance(item, dict):
                raise InputError(f"{self.name}, item {place}: each item of the array must be {_ROW_SHAPE}")
            yield place, item

    def _lines(self, lines: Iterable[str]) -> Objects:
        is_first = True
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = _decode(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                if is_first and line.rstrip().endswith(("{", "[")):
                    self._refuse_nested(self._whole())
                raise InputError(f"{self.name}, line {number}: not a whole JSON object, as JSON Lines needs")
            is_first = False
            yield number, record

    def _whole(self) -> Any:
        try:
            return _decode("".join(self.text.lines()))
        except json.JSONDecodeError as error:
            raise InputError(
                f"{self.name}, line {error.lineno}: not valid JSON ({error.msg}). "
                "Write one array of objects, or one object on each line."
            ) from None
        except RecursionError:
            raise InputError(f"{self.name}: the JSON is nested too deeply") from None

    def _refuse_nested(self, document: dict[str, Any]) -> None:
        """The file's only object may be a row, or a wrapper around splits, rows or columns."""
        nested = [key for key, value in document.items() if isinstance(value, list | dict) and value]
        holds_rows = any(
            isinstance(value, list) and value and isinstance(value[0], list | dict)
            for value in document.values()
        )
        is_one_line = sum(map(bool, map(str.strip, self.text.head))) == 1
        if nested and (len(nested) == len(document) or (holds_rows and not is_one_line)):
            raise InputError(
                f"{self.name}: this is one JSON object, with its data nested under {nested[:5]}. Write each "
                f"split to a file of its own, as an array or as lines, with {_ROW_SHAPE} for each row."
            )
