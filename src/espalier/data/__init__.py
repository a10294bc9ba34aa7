"""Users' files, read as rows."""

from espalier.data.sources import read_rows, read_table
from espalier.data.table import Row, Table, column_name, find_column

__all__ = ["Row", "Table", "column_name", "find_column", "read_rows", "read_table"]
