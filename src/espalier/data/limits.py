"""How large and how deep a data file may be. All rows are held in memory."""

from espalier.base.errors import InputError

MAX_FILE_BYTES = 512 * 2**20
MAX_ROWS = 2_000_000
MAX_ROW_CHARACTERS = 4_000_000
MAX_COLUMNS = 1_000
MAX_NESTING = 32


def check_size(name: str, num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_FILE_BYTES / 2**20:g} MiB. Use a part of it."
        )


def check_num_rows(name: str, num_rows: int) -> None:
    if num_rows > MAX_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_ROWS:,} rows. Use a part of it.")


def check_num_columns(place: str, num_columns: int) -> None:
    if num_columns > MAX_COLUMNS:
        raise InputError(
            f"{place} has more than the limit of {MAX_COLUMNS:,} columns. Remove the unused ones."
        )


def check_row_length(place: str, num_characters: int) -> None:
    if num_characters > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{place}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Shorten or remove it."
        )


def too_deep(place: str) -> InputError:
    return InputError(
        f"{place}: values are nested deeper than the limit of {MAX_NESTING} levels. Flatten them."
    )
