"""What the readers of text share: lines of a bounded length, and the line on which decoding failed."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from coach.data.records import MAX_CHARACTERS, TOO_LARGE
from coach.errors import CoachError

_UNDECODED = re.compile("[\0\udc80-\udcff]")


def check_decoded(text: str, path: Path, line: int) -> None:
    """Refuse text, starting on `line`, that holds bytes which the encoding does not have."""
    if ("\0" in text or not text.isascii()) and (match := _UNDECODED.search(text)):
        line += text.count("\n", 0, match.start())
        raise CoachError(
            f"{path}, line {line}: the byte 0x{ord(match[0]) & 0xFF:02x} is not text in the encoding that the file is "
            "read with. Save it as UTF-8, or name its --encoding, such as cp1252 or utf-16"
        )


def lines(file: IO[str], path: Path) -> Iterator[str]:
    """The lines of a file, with their ends."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        check_decoded(line, path, number)
        if len(line) > MAX_CHARACTERS:
            raise CoachError(f"{path}, line {number}: {TOO_LARGE}")
        yield line
