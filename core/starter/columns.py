"""For `init`: which columns of a table are its text, label and id, and what kind of task that is."""

import re
from dataclasses import dataclass, replace

import pandas as pd

from tunesemble.core.config.sources import fold
from tunesemble.core.config.task import Kind
from tunesemble.core.data.kinds.cells import names_in
from tunesemble.core.data.labels import class_key
from tunesemble.core.data.missing import MARKS, SENTINELS
from tunesemble.core.data.multilabel import find_separator, has_lists
from tunesemble.core.errors import InputError
from tunesemble.core.starter.label_sets import are_joined, are_lists, is_flag


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Names only break ties: a table whose headers are in any other language is judged by its contents.
TEXT_NAMES = _words(
    "text sentence review tweet comment message body content description title question answer query passage "
    "premise hypothesis utterance first second texte texto testo satz frase phrase текст 文本"
)
LABEL_NAMES = _words("label target gold y etiqueta étiquette etichetta rótulo метка 标签 ラベル")
CLASS_NAMES = _words(
    "class category topic intent sentiment polarity emotion duplicate paraphrase spam stars rating "
    "klasse kategorie classe catégorie clase categoría categoria класс категория 类别"
)
SET_NAMES = _words("tag genre keyword categories classes")
SCORE_NAMES = _words("score similarity relatedness ähnlichkeit similarité similitud")
ID_NAMES = _words("id idx uid uuid guid index key nr no number nummer numéro número номер 编号 unnamed")
FAMILIAR_NAMES = TEXT_NAMES | LABEL_NAMES | CLASS_NAMES | SCORE_NAMES | ID_NAMES

SAMPLE_ROWS = 2_000
FEWEST_FLAGS = 3  # fewer 0/1 columns are more often a label and a fact about the row
FEW_VALUES = 20  # whole numbers with no more values than this are classes
_NUMBER = "[-+\N{MINUS SIGN}]?[0-9.,]*[0-9](?:[eE][+-]?[0-9]+)?"
_DATE_OR_ADDRESS = r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}(?:[ T][0-9:.+\- APMZ]*)?|\S+(?:://|@)\S+"
# Scripts written without spaces, in which a character or two is a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")


def count_words(text: str) -> int:
    return len(_UNSPACED.sub(" w ", text).split())


@dataclass(frozen=True)
class Column:
    name: str
    place: int
    rows: int
    counts: pd.Series  # of each value that is not blank
    words: float  # in a typical cell
    is_numeric: bool
    is_whole: bool
    is_date_or_address: bool
    holds_sets: bool = False  # Then `rows` and `counts` are of the names in them.

    @classmethod
    def of(cls, name: str, place: int, cells: pd.Series) -> "Column":
        cells = cells.str.strip()
        cells = cells[cells != ""]
        unmarked = cells[~cells.str.lower().isin(MARKS - SENTINELS)]
        if unmarked.nunique() > 1:  # Beside one other value, as in + and -, a mark is the second class.
            cells = unmarked
        sample = cells.sample(min(len(cells), SAMPLE_ROWS), random_state=0)
        counts, numbers = cells.value_counts(), sample[sample.str.fullmatch(_NUMBER)]
        return cls(
            name,
            place,
            len(cells),
            counts,
            words=sum(map(count_words, sample)) / (len(sample) or 1),
            is_numeric=len(numbers) > 0.95 * len(sample),
            is_whole=not any("." in class_key(number) for number in numbers.unique()),
            is_date_or_address=sample.str.fullmatch(_DATE_OR_ADDRESS).sum() > 0.8 * len(sample),
        )

    def as_sets(self, cells: pd.Series) -> "Column":
        """As the names in its cells. Prose has commas too, so joined names need a telling header."""
        cells = cells.str.strip()
        cells = cells[cells != ""]
        is_likely = self.is_named(LABEL_NAMES | CLASS_NAMES | SET_NAMES) and not self.is_named(TEXT_NAMES)
        if not (are_lists(cells) or (is_likely and are_joined(cells))):
            return self
        separator = find_separator(cells.unique().tolist())
        names = pd.Series(
            [name for cell in cells.tolist() for name in names_in(cell, separator)], dtype="str"
        )
        return replace(Column.of(self.name, self.place, names), holds_sets=True, is_numeric=False)

    def is_named(self, names: frozenset[str]) -> bool:
        """`is_duplicate`, `Labels` and `ticketId` are named as duplicate, label and id."""
        words = re.findall(r"[^\W\d_]+", fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name)))
        return any(word in names or word.removesuffix("s") in names for word in words)

    @property
    def variety(self) -> float:
        return len(self.counts) / self.rows

    @property
    def could_be_classes(self) -> bool:
        return self.variety < 1 and len(self.counts) <= max(self.rows // 2, FEW_VALUES)

    @property
    def could_be_label(self) -> bool:
        is_serial = self.is_whole and self.variety > 0.99 and not self.is_named(LABEL_NAMES | SCORE_NAMES)
        return (self.is_numeric and not is_serial) or self.could_be_classes

    @property
    def is_prose(self) -> bool:
        """Texts may repeat, as a query does for each passage, but so do the long names of classes."""
        is_varied = self.variety > 0.2 or (self.words >= 6 and len(self.counts) > FEW_VALUES)
        return self.words >= 3 and (is_varied or self.is_named(TEXT_NAMES))


@dataclass(frozen=True)
class Guess:
    kind: Kind
    texts: list[Column]
    label: Column
    id: Column | None
    other_labels: list[Column]
    flags: list[Column]  # the 0/1 columns of a multi-label task, `label` among them

    @property
    def label_names(self) -> list[str]:
        return [column.name for column in self.flags or [self.label]]


def guess_columns(table: pd.DataFrame, where: str) -> Guess:
    """Raises InputError if the table is not one of labelled texts."""
    columns = [Column.of(name, place, table[name]).as_sets(table[name]) for place, name in enumerate(table)]
    usable = [c for c in columns if len(c.counts) > 1 and not c.is_date_or_address]
    labels = sorted(
        (c for c in usable if c.could_be_label), key=lambda c: _label_rank(c, len(table)), reverse=True
    )
    usable = [c for c in usable if not c.holds_sets]
    # A column of ticks and blanks has only one value.
    flags = [c for c in columns if is_flag(c.counts) and (len(c.counts) > 1 or c.rows < len(table))]
    flags = [c for c in flags if not c.holds_sets]
    if len(flags) >= FEWEST_FLAGS:
        labels += [c for c in flags if len(c.counts) == 1]
    named_label = labels[0] if labels and labels[0].is_named(LABEL_NAMES | CLASS_NAMES) else None
    texts = _texts([c for c in usable if c is not named_label and not c.is_numeric], len(table))
    labels = [c for c in labels if c.name not in {text.name for text in texts}]
    names = ", ".join(repr(name[:30]) for name in table.columns[:10])
    if not texts or not labels:
        raise InputError(f"{where}: no column looks like {'labels' if texts else 'text'}, among {names}")
    label = labels[0]
    ids = [
        c
        for c in usable
        if c.words == 1 and c.variety > 0.95 and c.name not in {each.name for each in (*texts, label)}
        if c.rows > 0.95 * len(table) and (c.is_named(ID_NAMES) or c.place == 0)
    ]
    flags = _label_flags(label, flags)
    others = [c for c in labels[1:] if not c.is_named(ID_NAMES) and c.name not in {f.name for f in flags}]
    id_ = max(ids, key=lambda c: fold(c.name) == "id", default=None)
    return Guess("multilabel" if flags else _kind(label), texts, label, id_, others, flags)


def _label_flags(label: Column, flags: list[Column]) -> list[Column]:
    """If the likeliest label is one 0/1 column among several like it, they are one task."""
    if label.name not in {column.name for column in flags}:
        return []
    if label.is_named(LABEL_NAMES):
        named = [c for c in flags if c.is_named(LABEL_NAMES)]
        return named if len(named) > 1 and fold(label.name) not in LABEL_NAMES else []
    return flags if len(flags) >= FEWEST_FLAGS else []


def _label_rank(column: Column, rows: int) -> tuple:
    return (
        fold(column.name) in LABEL_NAMES,
        column.is_named(LABEL_NAMES),
        column.is_named(CLASS_NAMES | SCORE_NAMES),
        not column.is_named(ID_NAMES | TEXT_NAMES),
        not column.holds_sets or column.is_named(SET_NAMES),
        column.rows > rows / 2,
        column.could_be_classes or not column.is_whole,
        column.place,  # labels are usually added on the right
    )


def _texts(columns: list[Column], rows: int) -> list[Column]:
    """The wordiest column, with a second if that is prose too."""
    columns = [c for c in columns if c.is_prose or c.is_named(TEXT_NAMES) or c.variety > 0.5]
    columns = [c for c in columns if c.is_prose or not c.is_named(ID_NAMES)]
    columns.sort(key=lambda c: (c.is_prose and c.is_named(TEXT_NAMES), c.words * c.rows), reverse=True)
    if not columns:
        return []
    first, *others = columns
    siblings = [c for c in others if _stem(c.name) == _stem(first.name)]
    seconds = siblings or [c for c in others if c.is_prose and c.rows > 0.8 * rows]
    return sorted([first, *seconds[:1]], key=lambda column: column.place)


def _stem(name: str) -> str:
    """The same for sentence1 and sentence2, and for text_a and text_b."""
    return re.sub(r"[ _]?[12]$|[ _][ab]$", "", fold(name))


def _kind(label: Column) -> Kind:
    # Lists such as 1,2 pass for decimals, which only a name can confirm.
    is_score = (
        label.is_numeric and len(label.counts) > 2 and label.is_named(SCORE_NAMES | {"rating", "stars"})
    )
    if label.holds_sets or (not is_score and has_lists(label.counts.index)):
        return "multilabel"
    if not label.is_numeric or len(label.counts) == 2:
        return "classification"
    if not label.is_whole or not label.could_be_classes or label.is_named(SCORE_NAMES):
        return "regression"
    is_coded = label.is_named(LABEL_NAMES | ID_NAMES | CLASS_NAMES - {"rating"})
    return "classification" if is_coded or len(label.counts) <= FEW_VALUES else "regression"
