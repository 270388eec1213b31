"""Reads a CSV file as people and spreadsheets save one: under a title, with any delimiter, in any number format."""

import csv
import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from shardsmith.errors import InputError

_MAX_TITLE_LINES = 20
_DELIMITERS = ",;\t"
_DELIMITER_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # with which a spreadsheet states its delimiter

# An unknown column is taken for a misspelt one if it is this similar to it, or if the two begin alike.
_MIN_SIMILARITY = 0.8
_MIN_STEM_LETTERS = 4
_MAX_STEM_LETTERS = 6
_PASSING_PREFIXES = ("peak", "predicted", "measured", "memory", "model")  # of columns that only pass through

# A number with a mark between its thousands: `group` is that mark, `more` a second group, and `rest` the decimals.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<group>[,.'\u2019 \xa0\u202f])\d{3}(?P<more>(?P=group)\d{3})*(?P<rest>[.,]\d+)?")
_DECIMAL = re.compile(r"\d*(?P<mark>[.,])\d+([eE][-+]?\d+)?")
_OTHER_MARK = {".": ",", ",": "."}


class _Header(NamedTuple):
    """One way to read a line as the table's header."""

    line_index: int
    delimiter: str
    headings: list[str]


def column_name(heading: str) -> str:
    """Normalise a heading, so that `Zero Stage`, `zero-stage` and `ZeroStage` are all one."""
    return re.sub(r"[\W_]+", "", heading).lower()


def _find_header(lines: list[str], required: Collection[str]) -> _Header:
    """Find the line and the delimiter that give the most of the required columns."""
    lines = lines or [""]
    stated = _DELIMITER_LINE.fullmatch(lines[0])
    delimiters = stated[1] if stated else _DELIMITERS
    candidates = []
    for line_index, line in enumerate(lines):
        for delimiter in delimiters:
            headings = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(_Header(line_index=line_index, delimiter=delimiter, headings=headings))
    wanted = set(map(column_name, required))
    return max(candidates, key=lambda header: len(wanted & set(map(column_name, header.headings))))


def _check_columns(path: Path, headings: list[str], known: Collection[str], required: Collection[str]) -> None:
    """Refuse a table that has a column twice, seems to misspell a known one, or lacks a required one."""
    names = [column_name(heading) for heading in headings]
    known_by_name = {column_name(column): column for column in known}
    absent = {name: column for name, column in known_by_name.items() if name not in names}
    for heading, name in zip(headings, names, strict=True):
        if name and names.count(name) > 1:
            raise InputError(f"{path} has the column {heading.strip()} twice. Remove one.")
        if name in known_by_name or name.startswith(_PASSING_PREFIXES):
            continue
        if meant := _resembled_name(name, absent):
            problem = f"{path} has a column {heading.strip()!r}, which is not one that is read."
            raise InputError(f"{problem} If it is {absent[meant]}, name it so; if not, give it a less similar name.")
    if missing := [column for column in required if column_name(column) in absent]:
        raise InputError(f"{path} lacks the columns {', '.join(missing)}. A line at its top should name them.")


def _resembled_name(name: str, candidates: Collection[str]) -> str | None:
    """Return the candidate of which this name could be a misspelling or an abbreviation."""
    if similar := difflib.get_close_matches(name, candidates, n=1, cutoff=_MIN_SIMILARITY):
        return similar[0]
    if len(name) < _MIN_STEM_LETTERS:
        return None
    stem = name[:_MAX_STEM_LETTERS]
    return next((candidate for candidate in candidates if candidate.startswith(stem)), None)


def read_table(path: Path, known: Collection[str], required: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row that is not empty: its place for messages, and its cells under the file's own headings."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            top_lines = list(islice(file, _MAX_TITLE_LINES))
            header = _find_header(top_lines, required)
            lines = chain(top_lines[header.line_index :], file)
            reader = csv.DictReader(lines, restval="", delimiter=header.delimiter, skipinitialspace=True)
            _check_columns(path, list(reader.fieldnames or []), known, required)
            for cells in reader:
                where = f"{path}, line {header.line_index + reader.line_num}"
                surplus_cells = cells.pop(None, [])
                if any(cell.strip() for cell in surplus_cells):
                    raise InputError(f"{where} has more cells than there are columns. Quote a cell that has a comma.")
                if any(cell.strip() for cell in cells.values()):
                    yield where, cells
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from None


def decimal_mark(cells: Iterable[tuple[str, bool]]) -> str | None:
    """Return the decimal mark that a table's numbers show, if they agree. Each comes with whether it may have decimals.

    A point between the thousands of a whole number, as in 4.096, shows a decimal comma, and so does 12,5.
    """
    shown = {mark for cell, has_decimals in cells if (mark := _mark_shown_by(cell, has_decimals))}
    return shown.pop() if len(shown) == 1 else None


def _mark_shown_by(cell: str, has_decimals: bool) -> str | None:
    """Return the decimal mark that one cell proves, if it proves any."""
    grouped = _GROUPED.fullmatch(cell)
    if not grouped:
        decimal = _DECIMAL.fullmatch(cell)
        return decimal["mark"] if decimal else None
    if grouped["rest"]:
        return grouped["rest"][0]
    # A cell such as 4.096 proves nothing in a column with decimals. Nor does 4.000 in any column, which may be 4.
    could_be_decimal = not grouped["more"] and (has_decimals or cell.endswith(".000"))
    return None if could_be_decimal else _OTHER_MARK.get(grouped["group"])


def usual_decimal_mark(path: Path, required: Collection[str]) -> str | None:
    """Return the decimal mark to assume where a table's numbers do not show it.

    That is the point if commas separate the cells. With semicolons or tabs it may be either, and this returns None.
    """
    with path.open(newline="", encoding="utf-8-sig") as file:
        header = _find_header(list(islice(file, _MAX_TITLE_LINES)), required)
    return "." if header.delimiter == "," else None


def plain_number(column: str, cell: str, has_decimals: bool, mark: str | None) -> str:
    """Return a number without marks between its thousands, and with a decimal point. Any other cell stays as it is.

    `mark` is the table's decimal mark. Without it, a number such as 3.200 that could be read in two ways is refused.
    """
    grouped = _GROUPED.fullmatch(cell)
    if not grouped:
        return cell.replace(",", ".") if _DECIMAL.fullmatch(cell) else cell
    group = grouped["group"]
    could_be_decimal = group in _OTHER_MARK and not grouped["more"] and not grouped["rest"]
    if could_be_decimal and has_decimals:
        if group == mark:
            return cell.replace(",", ".")
        if mark is None:
            raise _ambiguous_number(column, cell, f"Write it without the {group!r}, or with a fourth decimal.")
    elif could_be_decimal and cell.endswith(".000") and mark != ",":  # a whole number may be written with decimals
        raise _ambiguous_number(column, cell, f"Write it without the {group!r}.")
    return cell.replace(group, "").replace(",", ".")


def _ambiguous_number(column: str, cell: str, remedy: str) -> InputError:
    return InputError(f"{column} = {cell} can be read in two ways. {remedy}")
