import bz2
import csv
import gzip
import io
import json
import lzma
import random
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.data.tables import Columns, read_chunks
from tunesemble.core.errors import InputError
from tunesemble.core.texts import MAX_FIELD_CHARS

pytestmark = pytest.mark.filterwarnings("ignore::tunesemble.core.data.tables.LeftOutWarning")

HEADER = ["id", "text", "label"]
ROWS = [["007", "NA", "good"], ["1e5", "café; très bon", "bad"]]
CLEAN = "id,text,label\n007,NA,good\n1e5,café; très bon,bad\n"


def read(source, required=HEADER, **options):
    return pd.concat(read_chunks(source, Columns(required), **options))


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": 'id;text;label\n007;NA;good\n1e5;"café; très bon";bad',
    "spaces": 'id, text, label\n007, NA, good\n1e5, "café; très bon", bad\n',
    "byte-order mark": "\ufeff" + CLEAN.replace("id", '"id"'),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("id,text,label", "ID, Text ,LABEL"),
    "title": 'Reviews, "final; v2\nsep=,\n,,\n' + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing delimiters": CLEAN.replace("good\n", "good,,\n"),
    "joined files": CLEAN.replace("good\n", "good\n\ufeffid,text,label\n"),
    "index columns": "0\t\tid\ttext\tlabel\n1\t0.0\t007\tNA\tgood\n2\t1.0\t1e5\tcafé; très bon\tbad\n",
    "json array": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=1),
    "jsonl": '{"id":"007","text":"NA","label":"good"}\n\n{"Label":"bad","id":1e5,"text":"café; très bon"}',
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_as_the_clean_one(write, form):
    assert read(write(SAVED_AS[form])).values.tolist() == ROWS


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_any_text_survives_any_writer(write, tmp_path, seed):
    rng = random.Random(seed)
    pieces = ['"', '""', ",", ";", "\t", "\n", "|", " ", "NA", "null", "é", "字", "\\", "'", "\u2028", "word"]
    rows = [[f"0{i}", "".join(rng.choices(pieces, k=rng.randint(0, 6))).strip(), "x"] for i in range(12)]
    frame = pd.DataFrame(rows, columns=HEADER)
    frame.to_parquet(tmp_path / "data.bin")
    lines = "\n".join(json.dumps(dict(zip(HEADER, row, strict=True)), ensure_ascii=False) for row in rows)
    sources = [frame, tmp_path / "data.bin", write(lines, "data.json")]
    for number, delimiter in enumerate(",;\t"):
        text = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([HEADER, *rows])
        sources.append(write(text.getvalue(), f"{number}.txt"))
    for source in sources:
        assert read(source, chunk_rows=5).values.tolist() == rows


@pytest.mark.parametrize("texts", [['"opens', "plain", 'closes"'], ['"Wow" he said', '"whole"', '5" disk']])
def test_stray_quotes_in_an_unquoted_tsv_are_text(write, texts):
    path = write("id\ttext\tlabel\t\n" + "".join(f"1\t{text}\tx\n" for text in texts))
    assert read(path)["text"].tolist() == texts


def test_a_short_row_does_not_make_stray_quotes_swallow_rows(write):
    path = write('id\ttext\tlabel\n1\t"opens\tx\n2\tno "label"\n3\tcloses"\ty\nTotal: 3\n')
    assert read(path)["text"].tolist() == ['"opens', 'no "label"', 'closes"', ""]


def test_a_zip_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "data.zip", "w") as archive:
        for name in ("__MACOSX/._train.csv", "data/", "data/.DS_Store", "README.txt", "data/LICENSE"):
            archive.writestr(name, "")
        archive.writestr("data/train.csv", CLEAN)
    assert read(path).to_numpy().tolist() == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("data/test.csv", CLEAN)
    with pytest.raises(InputError, match=r"holds 2 files.*train\.csv.*test\.csv"):
        read(path)


def test_the_index_is_the_line_on_which_a_row_starts(write):
    table = read(write('title\nid,text,label\n1,"a\nb",x\n\n2,short\n3,c,y\n'))
    assert table.index.tolist() == [3, 6, 7]
    assert table["label"].tolist() == ["x", "", "y"]


def test_one_column_keeps_commas_and_empty_texts(write):
    assert read(write('text\none, two\n""\n\nthree\n'), ["text"])["text"].tolist() == [
        "one, two",
        "",
        "three",
    ]


def test_a_title_that_is_also_a_column_name(write):
    assert read(write("Text\n\nid,text\n1,a\n"), ["text"])["text"].tolist() == ["a"]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(write, suffix, module):
    packed = module.compress(SAVED_AS["tabs"].encode())
    assert read(write(packed, f"data.csv.{suffix}")).values.tolist() == ROWS
    with pytest.raises(InputError, match="cannot be read"):
        read(write(packed[:-12], f"cut.csv.{suffix}"))


def test_zipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data.csv", CLEAN)
    assert read(tmp_path / "data.zip").values.tolist() == ROWS


def test_brackets_in_a_name_are_not_a_pattern(write):
    assert read(write(CLEAN, "data [1].csv")).values.tolist() == ROWS


def test_urls_on_a_server_without_range_requests(write, tmp_path):
    write(gzip.compress(CLEAN.encode()), "data.csv.gz")
    pd.DataFrame(ROWS, columns=HEADER).to_parquet(tmp_path / "data.parquet")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert read(f"{url}/data.csv.gz?download=1").values.tolist() == ROWS
            assert read(f"{url}/data.parquet").values.tolist() == ROWS
            with pytest.raises(InputError, match=r"absent\.csv: no such file"):
                read(f"{url}/absent.csv")
        finally:
            server.shutdown()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named_not_guessed(write, encoding):
    path = write(SAVED_AS["tabs"].encode(encoding))
    assert read(path, reading=ReadOptions(encoding)).values.tolist() == ROWS
    with pytest.raises(InputError, match=f"line {3 if encoding == 'cp1252' else 1}: not utf-8 .*`encoding`"):
        read(path)


def test_parquet_whole_numbers_beside_nulls_stay_whole(tmp_path):
    pq.write_table(pa.table({"id": [2**60 + 1, None], "text": ["a", None]}), tmp_path / "data.parquet")
    assert read(tmp_path / "data.parquet", ["id", "text"]).values.tolist() == [
        [str(2**60 + 1), "a"],
        ["", ""],
    ]


def test_a_dataframe_may_keep_its_ids_in_the_index_and_is_left_alone():
    frame = pd.DataFrame({"text": ["a", None], "label": pd.Categorical([1, 2])}, pd.Index([9, 9], name="id"))
    before = frame.copy()
    assert read(frame).values.tolist() == [["9", "a", "1"], ["9", "", "2"]]
    assert read(frame.rename_axis(None), ["text"]).index.tolist() == [1, 2]
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("A title\nid;texts;label\n", "line 2: no column 'text'. Did you mean 'texts'"),
        ("id,text,text,label\n", "2 columns are named 'text'"),
        ("id,text,label\n1,a,x\n2,b, c,y\n", "line 3: 4 fields, but the header has 3"),
        ('id,text,label\n1,"a,x\n2,b,y\n', "line 2: a quote is unclosed"),
        ('{"id":1,"text":"a","label":1}\n{"id":2,', "line 2: not a whole JSON object"),
        ('# note\n{"id":1,"text":"a","label":1}\n', "line 1: not a whole JSON object"),
        ('{"id":1,"text":"a","label":[1,2]}', "line 1: 'label' holds a list"),
        ('[\n {"id":1},\n]', "line [23]: not valid JSON"),
        ('[["a", "x"]]', "item 1: each item of the array must be an object"),
        ('[{"id":1,"text":"a","label":1},{"text":["b"]}]', "item 2: 'text' holds a list"),
        ('{\n "train": [\n  ["a", "x"]\n ],\n "n": 1\n}', r"nested under \['train'\]"),
        ('{"train": [["a", "x"]], "dev": [["b", "y"]]}', r"nested under \['train', 'dev'\]"),
        ("id;text;label\n1;\"Hi\" you;x\n2;'a; b';x\n", "line 3: .*single quotes"),
        ("id,label,text,,\n1,x,a,,\n2,y,Hi, you,\n", "line 3: 'you' is in a column with no name"),
        ("id,label,text,Unnamed: 3\n1,x,a,\n2,y,Hi, you\n", "line 3: 'you' is in a column with no name"),
        ("__label__a one, two\n__label__b three, four\n", "fastText"),
        ("NUM:date when\n" * 3, "starts with a label such as 'NUM:date'"),
        ('```json\n[\n {\n  "id": 1\n }\n]\n```', "line 1 is not part of the JSON"),
        ("some words\nother words\n", "separate files"),
        ("1,some words,x\n2,other words,x\n", "seems to have no header"),
        (b"PK\x03\x04", "cannot be read as a workbook"),
        (b"PAR1 cut short", "cannot be read"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(write, content, message):
    with pytest.raises(InputError, match=rf"data\.csv.*{message}"):
        read(write(content))


def test_a_missing_file_names_its_nearest_neighbour(write):
    with pytest.raises(InputError, match=r"no such file. Did you mean 'train\.csv'"):
        read(write(CLEAN, "train.csv").with_name("trian.csv"))


def test_the_field_limit(write):
    assert len(read(write(f"id,text,label\n1,{'a' * MAX_FIELD_CHARS},x"))) == 1
    for excess in (1, 100):
        with pytest.raises(InputError, match=r"line 2: .* over the limit of 1,000,000"):
            read(write(f"id,text,label\n1,{'a' * (MAX_FIELD_CHARS + excess)},x"))
