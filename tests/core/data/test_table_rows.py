"""Every row is read, or counted, or stops the reading with its line."""

import random
import warnings

import pandas as pd
import pytest
from support.tables import FORMS, generated_table, same_rows, workbook

from tunesemble.core.config.sources import ReadOptions
from tunesemble.core.data.tables import ROW_NUMBER, Columns, LeftOutWarning, read_chunks, read_header
from tunesemble.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::tunesemble.core.data.tables.LeftOutWarning")

STRAY = [['"the screen', "a"], ["the van", "b"], ["the bill", "a"], ['a shelf of 12"', "b"], ["last", "a"]]
ROWS = [["the van is late", "a"], ["the bill, again", "b"], ["the hinge", "a"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table"


@pytest.fixture
def read(path):
    def read(content, *names, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        columns = Columns([name for name in names if name != ROW_NUMBER], numbered=ROW_NUMBER in names)
        return pd.concat(read_chunks(path, columns, ReadOptions(**options))).values.tolist()

    return read


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_rows_in_equal_rows_out_or_there_is_an_error(read, form):
    refused = 0
    for seed in range(40):
        content, names, rows = generated_table(random.Random(seed), form)
        with warnings.catch_warnings(action="ignore", category=LeftOutWarning):
            try:
                found = read(content, *names, header=form != "headerless")
            except InputError as error:
                assert ", line " in str(error) and "`quotes: " in str(error), seed
                refused += 1
                found = read(content, *names, header=form != "headerless", quotes=form != "unquoted")
        assert same_rows(found, rows, form), seed
    assert refused <= {"unquoted": 40, "quoted": 4, "headerless": 4}.get(form, 0)


@pytest.mark.parametrize("delimiter", [",", ";", "|", ", "])
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_that_would_swallow_rows_are_refused(read, delimiter, order):
    content = "".join(delimiter.join(row[::order]) + "\n" for row in [["text", "label"], *STRAY])
    with pytest.raises(InputError, match=r"line 2: .*stray.*`quotes: false`"):
        read(content, "text")
    assert read(content, "text", "label", quotes=False) == STRAY


def test_quotes_true_is_how_the_first_release_read_stray_quotes(read):
    content = 'label,text\na,"one\nb,two"\na,three\n'
    with pytest.raises(InputError, match=r"2 lines up to line 3.*`quotes: true`.*resumes"):
        read(content, "text")
    assert read(content, "text", quotes=True) == [["one\nb,two"], ["three"]]


def test_a_tsv_is_read_without_quotes_and_says_so(read):
    with pytest.warns(LeftOutWarning, match="line 2: quotes are read as text"):
        assert read('label\ttext\na\t"one\nb\ttwo"\n', "text") == [['"one'], ['two"']]
    with pytest.warns(LeftOutWarning, match="line 3: quotes are read as text"):
        assert len(read('text\tlabel\nzero\ta\n"one\t\ntwo"\tb\n', "text")) == 3


@pytest.mark.parametrize(
    "content",
    [
        'text\n"one\ntwo\nthree"\n',
        'text,other,label\n"one,two",a\nthree,four,a\n',
        'id,text\n1,"a real\nline break"\n2,"one\n3,two"\n4,three\n',
    ],
)
def test_other_places_for_stray_quotes(read, content):
    with pytest.raises(InputError, match="may be stray"):
        read(content, "text")


@pytest.mark.parametrize("names", [["text", "label"], ["label", "text"], ["text"]])
def test_letters_with_commas_and_line_breaks_need_no_option(read, names):
    texts = [
        "Dear Bob,\nthanks, and more,\nAnn",
        "Hi, you\nbye, now",
        "We sent 1,000\nbut 2,000 came",
        "a, b",
    ]
    table = pd.DataFrame({"text": texts, "label": list("abab")})[names]
    assert read(table.to_csv(index=False), *names) == table.values.tolist()


def test_one_column_of_texts_that_all_have_line_breaks(read):
    table = pd.DataFrame({"text": [f"Title {n}\nGood, mostly." for n in range(8)]})
    assert read(table.to_csv(index=False), "text") == table.values.tolist()


@pytest.mark.parametrize("names", [["text", "label"], ["label", "text"]])
def test_lines_with_prose_where_the_label_belongs_are_no_rows(read, names):
    texts = ["It was 1,200 last year\nand is 3,400 this year", *(f"review {n}" for n in range(9))]
    table = pd.DataFrame({"text": texts, "label": ["good", "bad"] * 5})[names]
    assert read(table.to_csv(index=False), *names) == table.values.tolist()


@pytest.mark.parametrize(
    "content",
    [
        "id,body,kind\n1,the van,video\n2,the bill,text\n3,the box,video\n",
        "body,kind\nthe bill,text\nthe box,video\n",
        "id,body\n1,the van\n2,a box; text\n3,the bill\n",
        'id,body\n1,"one\ntext\ntwo"\n2,the bill\n',
        "body\nthe van\ntext\nthe bill\n",
        workbook(a=[["body", "kind"], ["the bill", "text"], ["the box", "video"]]),
    ],
    ids=range(6),
)
def test_a_row_is_not_taken_for_the_header(read, content):
    with pytest.raises(InputError, match=r"(line|row) 1: no column 'text'"):
        read(content, "text")


def test_rows_keep_their_numbers_and_those_left_out_are_counted(read):
    counts = r"1 row above the header \(line 1\); 2 empty rows \(line 4, 6\); 1 row repeating .* \(line 7\)"
    with pytest.warns(LeftOutWarning, match=counts):
        found = read("Notes\ntext,note\nbread,x\n,\nball,y\n\ntext,note\nbat,z\n\n\n", "text", ROW_NUMBER)
    assert found == [["bread", 1], ["ball", 3], ["bat", 6]]


@pytest.mark.parametrize("form", [",", "\t", "workbook"])
def test_a_table_with_no_header_has_columns_by_position(read, path, form):
    as_text = pd.DataFrame(ROWS).to_csv(sep=form[0], header=False, index=False)
    content = workbook(a=ROWS) if form == "workbook" else as_text
    assert read(content, "column_1", "column_2") == read(content, "text", "label", header=False) == ROWS
    assert read_header(str(path)) == ["column_1", "column_2"]
    assert read(content, "column_1", "column_2", header=True) == ROWS[1:]
    with pytest.raises(InputError, match="no column 'column_3', as there are only 2"):
        read(content, "column_3")
    with pytest.raises(InputError, match="unclear which of 2 columns"):
        read(content, "text", header=False)


def test_positions_are_not_applied_to_what_has_a_header(read):
    with pytest.raises(InputError, match=r"line 1: this looks like a header.*--header"):
        read("id,text\n1,a\n", "column_1")
    assert read("id,column_1\n1,a\n", "column_1") == [["a"]]
    assert next(read_chunks(pd.DataFrame(ROWS), Columns(["column_2"])))["column_2"].tolist() == list("aba")
    with pytest.raises(InputError, match="no column 'column_1'"):
        next(read_chunks(pd.DataFrame({"id": [1], "text": ["a"]}), Columns(["column_1"])))


def test_with_no_header_a_line_of_prose_is_one_text(read):
    assert read("one, two\nthree, four\n", "text", header=False) == [["one, two"], ["three, four"]]


def test_with_no_header_texts_are_not_cut_at_commas(read):
    with pytest.raises(InputError, match="line 3: 2 fields, but other rows have 3"):
        read("a,one, two\nb,three, four\na,five\n", "column_1", "column_2")


def test_a_workbooks_numbers_read_as_they_are_shown(read):
    content = workbook(a=[["Reviews"], ["id", "text"], [7, "007"], [2.5, "a\nb"]])
    with pytest.warns(LeftOutWarning, match=r"above the header \(row 1\)"):
        assert read(content, "id", "text") == [["7", "007"], ["2.5", "a\nb"]]


def test_no_sheet_is_passed_over_in_silence(read, path):
    header = ["text", "label"]
    content = workbook(empty=[], notes=[["From the shop"]], march=[header, *ROWS])
    with pytest.warns(LeftOutWarning, match=r"read the sheet 'march'.*'notes'"):
        assert read(content, *header) == ROWS
    content = workbook(march=[header, *ROWS], april=[header, ROWS[0]])
    assert read(content, *header, sheet="april") == ROWS[:1]
    with pytest.raises(InputError, match=r"no sheet 'April'\. Did you mean 'april'"):
        read(content, *header, sheet="April")
    for attempt in (lambda: read(content, *header), lambda: read_header(str(path))):
        with pytest.raises(InputError, match=r"\['march', 'april'\].*`sheet`"):
            attempt()
