"""For `init`: which files in a folder belong to one task, and in what role, going by their names."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from tunesemble.core.errors import InputError
from tunesemble.core.store.folder import MANIFEST

MOST_TABLES = 1_000
COMPRESSED = {".gz", ".bz2", ".xz", ".zip"}
# Some are among them only so that the reader can say why it cannot read one.
WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
TABLES = {"", *".csv .tsv .tab .txt .dat .data .label .jsonl .ndjson .json .parquet .pq".split(), *WORKBOOKS}  # noqa: SIM905
ROLE_WORDS = {
    "train": "train training trainset entrenamiento entraînement apprentissage treino",
    "dev": "dev devset development val valid validation eval validación validação validierung",
    "holdout": "holdout heldout",
    "test": "test testing testset unlabeled unlabelled prueba teste",
}
ROLES = {word: role for role, words in ROLE_WORDS.items() for word in words.split()}
FILLERS = {"data", "dataset", "set", "split"}
# The CS224N default project's decorations (ids-sst-test-student), and a hub data set's shard numbers.
_DECORATIONS = re.compile(r"^ids-(?=sst|cfimdb)|(?<=test)-student$|-\d{5}-of-\d{5}.*")
_WORD_BREAK = re.compile(r"[\s_.\-]+|(?<=[a-z])(?=Train|Dev|Valid|Test)")

Files = dict[str, Path]  # by role


def group_files(data: Path) -> tuple[dict[str, Files], list[str]]:
    """Each would-be task's files, by its name, and why each other file is left out."""
    root = data if data.is_dir() else data.parent
    skipped: list[str] = []
    tables = []
    for path in _walk(data) if data.is_dir() else [data]:
        if path == data or _uncompressed(path).suffix.lower() in TABLES:
            tables.append((path, *_name_and_role(path.relative_to(root))))
        else:
            skipped.append(f"{path}: not named as a table, such as .csv, .tsv, .jsonl or .parquet")
        if len(tables) > MOST_TABLES:
            raise InputError(
                f"{data} holds over {MOST_TABLES:,} tables. Give the folder of one study's data."
            )
    groups: dict[str, Files] = {}
    spellings: dict[str, str] = {}
    # reviews-train.csv has a better claim than reviews.csv, which may hold every split.
    for path, name, role in sorted(tables, key=lambda table: table[2] is None):
        files = groups.setdefault(spellings.setdefault(name.casefold(), name), {})
        if (first := files.setdefault(role or "train", path)) != path:
            skipped.append(f"{path}: {first.name} is the {role or 'train'} file. To use both, join them.")
    trained = {name: files for name, files in groups.items() if "train" in files}
    if len(trained) == 1 and "" in groups.keys() - trained.keys():  # as with reviews.csv and test.csv
        only = next(iter(trained.values()))
        only |= {role: groups[""].pop(role) for role in groups[""].keys() - only.keys()}
    for name in sorted(groups.keys() - trained.keys()):
        skipped += [
            f"{path}: named as a {role} file, but no training file has a like name"
            for role, path in groups[name].items()
        ]
    return dict(sorted(trained.items())), skipped


def _walk(data: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(data):
        folders[:] = sorted(
            f for f in folders if not _is_hidden(f) and not Path(parent, f, MANIFEST).exists()
        )
        paths = (Path(parent, name) for name in sorted(names) if not _is_hidden(name))
        yield from filter(Path.is_file, paths)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__"))  # ~$ is the lock of an open workbook


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED else path


def _name_and_role(path: Path) -> tuple[str, str | None]:
    parts = [*path.parent.parts, _DECORATIONS.sub("", _uncompressed(path).stem)]
    words = [word for part in parts for word in _WORD_BREAK.split(unicodedata.normalize("NFC", part)) if word]
    places = [place for place, word in enumerate(words) if word.casefold() in ROLES]
    role = ROLES[words[places[-1]].casefold()] if places else None
    kept = (
        word for word in words if word.casefold() not in FILLERS and ROLES.get(word.casefold(), "") != role
    )
    return "-".join(dict.fromkeys(kept)), role
