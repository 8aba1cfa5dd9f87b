"""A generated table gives back its rows, and a damaged one gives strings, or else there is an InputError."""

import gzip
import io
import sys
import warnings
import zipfile
from pathlib import Path

from harness import fuzz, mutate

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.data.tables import Columns, LeftOutWarning, read_chunks, read_header

sys.path.append(str(Path(__file__).parent.parent))
from support.tables import FORMS, PIECES, generated_table, same_rows

TOKENS = [
    text.encode()
    for text in (
        *PIECES,
        *("\r", "\0", "\ufeff", "\x1f", "[", "]", "{", "}", "[]", "null", "\\ud800", "\n\n", ",,\n", "1e999"),
        *("column_1", "id,text,label\n", "__label__", "<c/>", "<row/>", "<c><v>nan</v></c>", "[" * 2000),
    )
]


def read(path, names, reading):
    return [row for chunk in read_chunks(path, Columns(names), reading, 16) for row in chunk.values.tolist()]


def damage_inside(rng, archive):
    """A changed byte in a zip would only fail its checksum."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        target = rng.choice(old.namelist())
        for name in old.namelist():
            new.writestr(name, mutate(rng, old.read(name), TOKENS) if name == target else old.read(name))
    return file.getvalue()


def run_case(rng):
    form, path = rng.choice(FORMS + FORMS[:3]), Path("table")
    content, names, rows = generated_table(rng, form)
    if rng.random() < 0.5:
        path.write_bytes(content)
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = read(path, names, ReadOptions())
        if form != "unquoted" and any("`quotes: true`" in str(each.message) for each in caught):
            found = read(path, names, ReadOptions(quotes=True))  # It makes sense both ways, and said so.
        assert same_rows(found, rows, form), (form, len(found), len(rows), content)
        return
    if rng.random() < 0.05:
        path, content = Path("table.gz"), gzip.compress(content)
    is_inside = form == "workbook" and not path.suffix and rng.random() < 0.8
    content = damage_inside(rng, content) if is_inside else mutate(rng, content, TOKENS)
    path.write_bytes(content[: rng.choice([None] * 9 + [rng.randint(0, 30)])])
    choices = [None, None, True, False]
    encoding = rng.choice(["utf-8"] * 8 + ["cp1252", "utf-16"])
    reading = ReadOptions(encoding, rng.choice(choices), rng.choice(choices))
    if rng.random() < 0.3:
        names = read_header(str(path), reading) or names
    for row in read(path, rng.sample(names, rng.randint(1, len(names))), reading):
        "".join(row).encode()


if __name__ == "__main__":
    warnings.simplefilter("ignore", LeftOutWarning)
    fuzz(run_case)
