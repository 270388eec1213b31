"""A CSV file as people and spreadsheets save one."""

import csv
import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from shardsmith.errors import InputError

_MOST_TITLE_LINES = 20
_MEASUREMENTS = ("peak", "predicted", "measured", "memory", "model")  # and a name: columns that only pass through
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<group>[,.'\u2019 \xa0\u202f])\d{3}(?P<more>(?P=group)\d{3})*(?P<rest>[.,]\d+)?")
_DECIMAL = re.compile(r"\d*(?P<mark>[.,])\d+([eE][-+]?\d+)?")
_OTHER_MARK = {".": ",", ",": "."}


def column_name(heading: str) -> str:
    """`Zero Stage`, `zero-stage` and `ZeroStage` are all one."""
    return re.sub(r"[\W_]+", "", heading).lower()


def _heading(lines: list[str], required: Collection[str]) -> tuple[int, str, list[str]]:
    """The line that names the most columns, with its delimiter and cells."""
    wanted = set(map(column_name, required))
    stated = [found[1] for line in lines[:1] if (found := re.fullmatch(r'"?sep=(.)"?\s*', line, re.IGNORECASE))]
    readings = (
        (number, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
        for number, line in enumerate(lines or [""])
        for mark in stated or ",;\t"
    )
    return max(readings, key=lambda reading: len(wanted & set(map(column_name, reading[2]))))


def _check_columns(path: Path, headings: list[str], known: Collection[str], required: Collection[str]) -> None:
    names, wanted = list(map(column_name, headings)), {column_name(name): name for name in known}
    absent = {plain: name for plain, name in wanted.items() if plain not in names}
    for heading, name in zip(headings, names, strict=True):
        if name and names.count(name) > 1:
            raise InputError(f"{path} has the column {heading.strip()} twice. Remove one.")
        same_stem = [one for one in absent if len(name) >= 4 and one.startswith(name[:6])]
        near = difflib.get_close_matches(name, absent, 1, 0.8) or same_stem
        if near and name not in wanted and not name.startswith(_MEASUREMENTS):
            problem = f"{path} has a column {heading.strip()!r}, which is not one that is read."
            raise InputError(f"{problem} If it is {absent[near[0]]}, name it so; if not, give it a less similar name.")
    if missing := [name for name in required if column_name(name) in absent]:
        raise InputError(f"{path} lacks the columns {', '.join(missing)}. A line at its top should name them.")


def read_table(path: Path, known: Collection[str], required: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not empty, under the file's own headings, with its place."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            top = list(islice(file, _MOST_TITLE_LINES))
            skipped, delimiter, _ = _heading(top, required)
            reader = csv.DictReader(chain(top[skipped:], file), restval="", delimiter=delimiter, skipinitialspace=True)
            _check_columns(path, list(reader.fieldnames or []), known, required)
            for cells in reader:
                where = f"{path}, line {skipped + reader.line_num}"
                if any(cell.strip() for cell in cells.pop(None, [])):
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
    shown = set()
    for cell, has_decimals in cells:
        if grouped := _GROUPED.fullmatch(cell):
            is_surely_grouped = grouped["more"] or not (has_decimals or cell.endswith(".000"))
            if grouped["rest"]:
                shown.add(grouped["rest"][0])
            elif is_surely_grouped and grouped["group"] in _OTHER_MARK:
                shown.add(_OTHER_MARK[grouped["group"]])
        elif decimal := _DECIMAL.fullmatch(cell):
            shown.add(decimal["mark"])
    return shown.pop() if len(shown) == 1 else None


def usual_decimal_mark(path: Path, required: Collection[str]) -> str | None:
    """Return the point for a table that commas part. One with semicolons or tabs may have either mark."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        _, delimiter, _ = _heading(list(islice(file, _MOST_TITLE_LINES)), required)
    return "." if delimiter == "," else None


def plain_number(column: str, cell: str, has_decimals: bool, mark: str | None) -> str:
    """Return a number without marks between its thousands, and with a decimal point. Any other cell stays as it is.

    `mark` is the table's decimal mark. Without it, a number such as 3.200 that could be read in two ways is refused.
    """
    grouped = _GROUPED.fullmatch(cell)
    if not grouped:
        return cell.replace(",", ".") if _DECIMAL.fullmatch(cell) else cell
    group = grouped["group"]
    could_be_decimal = group in _OTHER_MARK and not grouped["more"] and not grouped["rest"]
    if could_be_decimal and has_decimals and group == mark:
        return cell.replace(",", ".")
    is_doubtful = mark is None if has_decimals else cell.endswith(".000") and mark != ","
    if could_be_decimal and is_doubtful:
        or_decimal = ", or with a fourth decimal" if has_decimals else ""
        raise InputError(f"{column} = {cell} can be read in two ways. Write it without the {group!r}{or_decimal}.")
    return cell.replace(group, "").replace(",", ".")
