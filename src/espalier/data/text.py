"""Text files in whichever encoding an editor or a spreadsheet saved them."""

import codecs
import logging
import re
import unicodedata
from pathlib import Path

from espalier.base.errors import InputError, suggest
from espalier.data import limits

_log = logging.getLogger(__name__)

# UTF-32 comes first, as its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WESTERN = ("cp1252", "mac_roman")
_OTHERS = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp932", "cp949", "cp950", "gb18030")
_SAMPLE_BYTES = 2**16
_CLEAR_LEAD = 0.1
_RESAVE = "Save the file as UTF-8."


def read_text(path: Path) -> str:
    """The text of a file, without a byte-order mark and with every line ending in `\\n`."""
    check_file(path)
    try:
        with path.open("rb") as file:
            raw = file.read(limits.MAX_FILE_BYTES + 1)  # a pipe has no size to check beforehand
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    limits.check_size(str(path), len(raw))
    text = _decode(raw, path).lstrip("\ufeff").removesuffix("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InputError(
            f"{path}, line {line}: there is a NUL character, so this is not plain text. "
            "Remove it, or save the file as plain text in UTF-8."
        )
    return text


def check_file(path: Path) -> None:
    """Refuse what is missing, a folder or too large, without opening it."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        limits.check_size(str(path), path.stat().st_size)
    except FileNotFoundError:
        advice = suggest(path.name, [other.name for other in path.parent.glob("*")])
        advice = advice if advice.startswith("Did you mean") else "Check the path."
        raise InputError(f"There is no file {path.absolute()}. {advice}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error


def _decode(raw: bytes, path: Path) -> str:
    marked = next((encoding for mark, encoding in _MARKS if raw.startswith(mark)), None)
    encoding = marked or _wide_encoding(raw) or "utf-8"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        if not marked and b"\0" in raw:
            raise InputError(f"{path} is not a text file. Save it as plain text in UTF-8.") from None
        if encoding == "utf-8" and not _is_partly_utf8(raw) and (page := _code_page(raw)):
            text = raw.decode(page)
            sample = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text[max(error.start - 20, 0) :])
            _log.warning(
                "%s is not UTF-8 and was read as %s. If %r is misspelt, save the file as UTF-8.",
                path,
                page,
                sample[0] if sample else "a word",
            )
            return text
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02X} is not valid "
            f"{encoding.removesuffix('-sig').upper()}, and no other encoding clearly fits. {_RESAVE}"
        ) from None


def _wide_encoding(raw: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark, known by where the zero bytes of ASCII characters fall."""
    sample = raw[:_SAMPLE_BYTES]
    if sample.count(0) * 20 < len(sample) or not sample:
        return None
    order = "le" if sample[3::4].count(0) >= sample[::4].count(0) else "be"
    for encoding in (f"utf-32-{order}", f"utf-16-{order}"):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
        except UnicodeDecodeError:
            continue
        if not re.search(r"[\x00-\x08\x0e-\x19]", text):
            return encoding
    return None


def _is_partly_utf8(raw: bytes) -> bool:
    """Whether this is UTF-8 with some damage, which a code page would turn into nonsense."""
    text = raw.decode(errors="replace")
    damaged = text.count("\ufffd")
    return len(text) - len(text.encode("ascii", "ignore")) - damaged >= damaged


def _code_page(raw: bytes) -> str | None:
    # Statistical detection is unreliable on a few accents, so the Western pages are judged by spelling.
    readings: dict[float, str] = {}
    has_mac_line_ends = b"\r" in raw and b"\n" not in raw
    for encoding in reversed(_WESTERN) if has_mac_line_ends else _WESTERN:  # the first wins a tie
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        readings.setdefault(_oddness(text), encoding)
    if readings and min(readings) <= 0.1:
        return readings[min(readings)]
    return "cp932" if _is_japanese(raw) else _clear_winner(raw)


def _is_japanese(raw: bytes) -> bool:
    """Kana mark it more surely than letter frequencies, which take it for Korean."""
    try:
        letters = re.sub(r"[\x00-\x7f]+", "", raw.decode("cp932"))[:_SAMPLE_BYTES]
    except UnicodeDecodeError:
        return False
    return 4 * len(re.findall("[\u3041-\u30ff]", letters)) > len(letters)


def _clear_winner(raw: bytes) -> str | None:
    """The detector always names a page, and in a close race it is often the wrong one."""
    import charset_normalizer

    best, *rivals = [*charset_normalizer.from_bytes(raw, cp_isolation=[*_WESTERN, *_OTHERS])] or [None]
    runner_up = max((rival.coherence for rival in rivals if rival), default=0.0)
    return best.encoding if best and best.coherence >= runner_up + _CLEAR_LEAD else None


def _oddness(text: str) -> float:
    """How unlike Western European writing the characters beyond ASCII are, from 0 to 1."""
    scores = []
    for match in re.finditer(r"[^\x00-\x7f]", text):
        at = match.start()
        scores.append(_character_oddness(text[max(at - 2, 0) : at].rjust(2), match[0], text[at + 1 : at + 2]))
        if len(scores) == _SAMPLE_BYTES:
            break
    return sum(scores) / len(scores)


def _character_oddness(before: str, character: str, after: str) -> float:
    previous = before[-1]
    if not any(neighbour.isascii() or neighbour.isspace() for neighbour in before + character):
        return 1  # a run beyond ASCII is another alphabet
    if character.isalpha() and character not in "ªºµ":
        if character.isupper() and (previous.islower() or not (previous + after).strip(" \n\r0123456789")):
            return 1
        common = unicodedata.normalize("NFD", character.lower())[0] in "aeioucnßæøœ"
        return (0.05 if character.isupper() else 0) if common else 1
    if previous.isalpha() and after.isalpha():
        return 0 if character in "\u2019\u2013\u2014\u2026\u00a0\u00b4" else 1
    return 1 if character in "\u201a\u2020\u2021\u02c6\u02dc\u00a8\u00af\u00b8\u00a4\u00a6" else 0
