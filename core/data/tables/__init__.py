"""Read named columns of a delimited, JSON, Parquet or workbook file, or of a DataFrame, as strings.

Every row is returned, or counted in a LeftOutWarning, or raises an InputError that names its line.
"""

from tunesemble.core.data.tables.columns import ROW_NUMBER, Columns, is_positional, locate
from tunesemble.core.data.tables.reader import Source, read_chunks, read_header, source_name
from tunesemble.core.data.tables.rows import LeftOutWarning, counting_left_out
from tunesemble.core.texts import MAX_FIELD_CHARS

__all__ = [
    "MAX_FIELD_CHARS",
    "ROW_NUMBER",
    "Columns",
    "LeftOutWarning",
    "Source",
    "counting_left_out",
    "is_positional",
    "locate",
    "read_chunks",
    "read_header",
    "source_name",
]
