"""Tables with awkward texts, written in every format by code that shares nothing with the reader."""

import csv
import io
import json
import zipfile
from xml.sax.saxutils import escape, quoteattr

import pandas as pd

PIECES = [
    '"',
    '""',
    ",",
    ", ",
    ";",
    "\t",
    "\n",
    "|",
    " ",
    "'",
    "\\",
    "NA",
    "é",
    "字",
    "text",
    "7",
    *["word"] * 6,
]
LAYOUTS = [["text"], ["text", "label"], ["label", "text"], ["id", "text", "label"], ["id", "text", "other"]]
FORMS = ["quoted", "unquoted", "headerless", "lines", "array", "parquet", "workbook"]
_SCHEMAS = "http://schemas.openxmlformats.org"


def workbook(**sheets):
    """The bytes of an .xlsx file with these sheets, each a list of rows of texts and numbers."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t xml:space="preserve">{escape(value)}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        entries = links = ""
        for n, (name, rows) in enumerate(sheets.items(), 1):
            entries += f'<sheet name={quoteattr(name)} sheetId="{n}" r:id="r{n}"/>'
            kind = f"{_SCHEMAS}/officeDocument/2006/relationships/worksheet"
            links += f'<Relationship Id="r{n}" Type="{kind}" Target="worksheets/{n}.xml"/>'
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            archive.writestr(
                f"xl/worksheets/{n}.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>"
            )
        relations = f"{_SCHEMAS}/officeDocument/2006/relationships"
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{relations}"><sheets>{entries}</sheets></workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="r" Type="{relations}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
    return file.getvalue()


def generated_table(rng, form):
    """The file's bytes, its column names and its rows."""
    names, delimiter = rng.choice(LAYOUTS), rng.choice(",;\t|")
    pieces = [piece for piece in PIECES if form != "unquoted" or piece not in ("\n", delimiter, ", ")]
    awkward = rng.choice([0.1, 0.5, 1])

    def value(name, number):
        if name in ("id", "label"):
            return f"0{number}" if name == "id" else rng.choice(["good", "bad"])
        text = "".join(rng.choices(pieces, k=rng.randint(1, 6))) if rng.random() < awkward else "plain words"
        return text.strip() or "word"

    rows = [[value(name, number) for name in names] for number in range(rng.randint(8, 30))]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if form == "workbook":
        return workbook(data=[names, *rows]), names, rows
    if form == "parquet":
        return pd.DataFrame(records).to_parquet(), names, rows
    if form == "array":
        text = json.dumps(records, indent=rng.choice([None, 1]))
    elif form == "lines":
        text = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    elif form == "unquoted":
        first, last = sorted(rng.sample(range(len(rows)), 2))
        place = names.index("text")
        rows[first][place], rows[last][place] = '"' + rows[first][place], rows[last][place] + '"'
        text = "".join(delimiter.join(row) + "\n" for row in [names, *rows])
    else:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting)
        writer.writerows([names, *rows] if form == "quoted" else rows)
        text = file.getvalue()
        if form == "headerless":
            names = [f"column_{place}" for place in range(1, len(names) + 1)]
    return text.encode(), names, rows


def same_rows(found, rows, form):
    """A text that is wholly in quotes loses them even in an unquoted file, since that cannot be told."""
    if form == "unquoted":
        found, rows = (
            [[c.replace('"', "").strip() for c in row] for row in table] for table in (found, rows)
        )
    return found == rows
