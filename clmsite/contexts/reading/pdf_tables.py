"""Finds the tables of a PDF's page, which records only where each piece of text is drawn.

Text in the order of drawing keeps columns of prose apart, but runs a table's cells together. Text
as laid out shows the cells, but mixes columns of prose. So a row is a few laid-out lines with gaps
in them that were drawn cell by cell, and a table is two or more rows in a run.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from clmsite.contexts.reading.extracted import markdown_table

MAX_ROW_LINES = 12
_CELL = re.compile(r"\S+(?: {1,2}\S+)*")
_BULLET = re.compile(r"[^\w\s#]|\(?\w{1,3}[.)]")

_Line = list[re.Match[str]]


@dataclass(frozen=True)
class _Cell:
    text: str
    left: int
    right: int


@dataclass(frozen=True)
class _Row:
    cells: list[_Cell]
    lines: int
    start: int
    end: int
    """Its place among the page's visible characters, in the order of drawing."""


def with_tables(drawn: str, laid_out: str) -> str:
    places = [at for at, char in enumerate(drawn) if not char.isspace()]
    lines = [cells for line in laid_out.splitlines() if (cells := list(_CELL.finditer(line)))]
    parts, done = [], 0
    for rows in _tables(lines, _visible(drawn)):
        parts += [drawn[done : places[rows[0].start]].strip(), markdown_table(_aligned(rows))]
        done = places[rows[-1].end - 1] + 1
    return "\n\n".join(filter(None, [*parts, drawn[done:].strip()]))


def _tables(lines: list[_Line], visible: str) -> Iterator[list[_Row]]:
    first = done = 0
    while first < len(lines):
        rows: list[_Row] = []
        after = first
        if len(lines[first]) > 1 and not _BULLET.fullmatch(lines[first][0][0]):
            while row := _row(lines[after : after + MAX_ROW_LINES], visible, done, rows):
                rows.append(row)
                after += row.lines
        if len(rows) > 1:
            yield rows
            first, done = after, rows[-1].end
        else:
            first += 1


def _row(lines: list[_Line], visible: str, done: int, above: list[_Row]) -> _Row | None:
    """The most of these lines that make one row, drawn straight after those above."""
    row = None
    for count in range(1, len(lines) + 1):
        cells = _cells(lines[:count])
        text = _visible("".join(cell.text for cell in cells))
        bounds = (above[-1].end, above[-1].end + len(text)) if above else (done, len(visible))
        fits = len(cells) > 1 and (not above or _goes_under(cells, lines[:count], above[0].cells))
        if fits and (start := visible.find(text, *bounds)) >= 0:
            row = _Row(cells, count, start, start + len(text))
    return row


def _goes_under(cells: list[_Cell], lines: list[_Line], header: list[_Cell]) -> bool:
    """Keeps out a caption, a page number, or another table that follows at once."""
    if min(map(len, lines)) == 1 and len(cells) > len(header):
        return False
    if len(lines[0]) == 1 and len(cells) < len(header):
        return False
    return len(lines[0]) > 1 or all(
        sum(cell.left < top.right and top.left < cell.right for top in header) < 2 for cell in cells
    )


def _cells(lines: list[_Line]) -> list[_Cell]:
    """Pieces that lie above each other are one cell."""
    pieces = [piece for line in lines for piece in line]
    spans: list[list[int]] = []
    for left, right in sorted(piece.span() for piece in pieces):
        if spans and left < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], right)
        else:
            spans.append([left, right])
    return [
        _Cell(" ".join(piece[0] for piece in pieces if left <= piece.start() < right), left, right)
        for left, right in spans
    ]


def _aligned(rows: list[_Row]) -> Iterator[list[str]]:
    """A row with empty cells has the others put under the nearest columns of the full rows."""
    width = max(len(row.cells) for row in rows)
    full = [row.cells for row in rows if len(row.cells) == width]
    columns = [
        (min(cell.left for cell in cells), max(cell.right for cell in cells))
        for cells in zip(*full, strict=True)
    ]
    for row in rows:
        texts, free = [""] * width, 0
        for placed, cell in enumerate(row.cells):
            gaps = [max(left - cell.right, cell.left - right) for left, right in columns]
            column = min(range(free, width - len(row.cells) + placed + 1), key=gaps.__getitem__)
            texts[column], free = cell.text, column + 1
        yield texts


def _visible(text: str) -> str:
    return "".join(text.split())
