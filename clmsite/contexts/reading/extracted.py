"""What the readers of all formats share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MAX_FILE_BYTES = 64 << 20
MAX_CHARS = 10_000_000
MAX_PAGES = 5_000


class UnreadableError(Exception):
    """Its message is for the user, and names the cause."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.message, self.code = message, code


@dataclass(frozen=True)
class Extracted:
    source: str
    pages: list[str]
    """Markdown. A file whose pages are unknown has one."""
    numbered: bool
    warnings: list[str] = field(default_factory=list)


def damaged(kind: str, detail: object) -> UnreadableError:
    cause = str(detail)[:200].rstrip(".")
    message = f"This {kind} file is damaged or incomplete ({cause}). Save it again."
    return UnreadableError(message, "file_damaged")


def too_large(limit: str) -> UnreadableError:
    message = f"The document is over the limit of {limit}. Split it into several contexts."
    return UnreadableError(message, "file_too_large")


def check_length(chars: int) -> None:
    if chars > MAX_CHARS:
        raise too_large(f"{MAX_CHARS:,} characters")


def markdown_table(rows: Iterable[Sequence[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    cells = [row for row in cells if any(row)]
    if cells:
        cells.insert(1, ["---"] * len(cells[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)
