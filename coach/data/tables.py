"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO

from coach.data.records import MAX_CHARACTERS, Dropped, Record, check_columns, naming, place
from coach.data.text_files import lines
from coach.errors import CoachError

_HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"


def read_table(file: IO[str], path: Path, is_column: Callable[[str], bool], *, usual: str) -> Iterator[Record]:
    """The rows below the header, as dicts. `usual` is the delimiter that the file's suffix suggests."""
    rest = lines(file, path)
    top = list(islice(rest, _HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    with naming(f"{path}, line 1"):
        check_columns(1 + max(map(top[0].count, _DELIMITERS)))
    start, delimiter = _find_header(top, path, is_column, usual)
    for number in range(start):
        yield Record(f"{path}, line {number + 1}", Dropped("above the header"))
    # A space at the start of a cell matters to a tokenizer, unless the header shows that it belongs to the delimiter.
    spaced = all(cell.startswith(" ") for cell in top[start].split(delimiter)[1:]) and delimiter in top[start]
    reader = csv.reader(chain(top[start:], rest), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    where = f"{path}, line {start + 1}"
    try:
        header = _names(next(reader), where)
        name, number = str(path), 1
        where = place(name, number, start + reader.line_num + 1)
        for cells in reader:
            yield Record(where, _row(header, cells, where, delimiter))
            number += 1
            where = place(name, number, start + reader.line_num + 1)
    except csv.Error as error:
        raise CoachError(
            f"{where}: broken quoting ({error}). A cell that starts with a quote must end with one, and double any "
            "inside it"
        ) from None


def _find_header(top: list[str], path: Path, is_column: Callable[[str], bool], usual: str) -> tuple[int, str]:
    """The first line with the most known column names, and the delimiter that shows them."""

    def cells(number: int, delimiter: str) -> list[str]:
        return list(filter(None, next(csv.reader([top[number]], delimiter=delimiter, skipinitialspace=True), [])))

    def known(option: tuple[int, str]) -> int:
        return sum(map(is_column, set(cells(*option))))

    best = max(((number, delimiter) for number in range(len(top)) for delimiter in (usual, *_DELIMITERS)), key=known)
    start, delimiter = best
    # Directly below a line of the same width, one known word is more likely a cell that says "question" than a header.
    if not known(best) or (known(best) == 1 and start and len(cells(start - 1, delimiter)) == len(cells(*best)) > 1):
        first = next(line for line in top if line.strip()).strip()
        raise CoachError(
            f"{path}, line 1: no header with a known column, such as prompt, question or text; the file starts with "
            f"{first[:80]!r}. Put a header on the first line, or map its names: --columns '{{question: NAME}}'"
        )
    return best


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    with naming(where):
        check_columns(len(names))
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise CoachError(f"{where}: the header has {twice[0]!r} twice: rename one")
    return names


def _row(header: list[str], cells: list[str], where: str, delimiter: str) -> dict[str, str] | Dropped:
    if not any(cell.strip() for cell in cells):
        return Dropped("blank")
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        raise CoachError(
            f"{where}: the row has {len(cells)} cells and the header {len(header)}. Give every row the header's "
            f"cells, and put a cell that contains {delimiter!r} or a line break in double quotes"
        )
    row = {name: cell for name, cell in zip_longest(header, cells) if name}
    return Dropped("repeated header") if all(name == cell.strip(" \ufeff") for name, cell in row.items()) else row
