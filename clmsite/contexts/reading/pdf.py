"""A PDF's text, page by page, with its tables as Markdown."""

import io
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler

from pypdf import PageObject, PdfReader

from clmsite.contexts.reading.extracted import (
    MAX_PAGES,
    Extracted,
    UnreadableError,
    check_length,
    damaged,
    too_large,
)
from clmsite.contexts.reading.pdf_tables import with_tables

STAMP_CHARS = 40
"""A scanner may put this much real text on its picture of a page, such as the page's number."""
_LISTED_PAGES = 10
_LIGATURE = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5]")
"""Also Kangxi radicals, which fonts give for the Chinese characters that look the same."""


def read(data: bytes) -> Extracted:
    with _complaints() as complaints:
        reader = PdfReader(io.BytesIO(data))
        # Many files are encrypted only to forbid changes, and open with an empty password.
        if reader.is_encrypted and not reader.decrypt(""):
            message = "This PDF is encrypted. Remove its password, and send it again."
            raise UnreadableError(message, "file_encrypted")
        if len(reader.pages) > MAX_PAGES:
            raise too_large(f"{MAX_PAGES:,} pages")
        pages, pictures, chars = [], [], 0
        for number, page in enumerate(reader.pages, 1):
            complaints.clear()
            text = _text_of(page)
            # pypdf goes on past what it cannot unpack or find, which would silently lose text.
            for complaint in complaints:
                if complaint.name == "pypdf.filters" or "not defined" in complaint.getMessage():
                    raise damaged("PDF", f"page {number} cannot be unpacked")
            if len(text.strip()) < STAMP_CHARS and len(page.images):
                pictures.append(number)
            pages.append(text)
            check_length(chars := chars + len(text))
    if pictures and all(len(text.strip()) < STAMP_CHARS for text in pages):
        message = "This PDF is scanned: its pages are pictures, not text. Run OCR on it first."
        raise UnreadableError(message, "file_scanned")
    return Extracted("pdf", pages, numbered=True, warnings=_scan_warning(pictures))


def _text_of(page: PageObject) -> str:
    text = page.extract_text()
    if text.count("\n"):
        laid_out = page.extract_text(extraction_mode="layout", layout_mode_space_vertically=False)
        text = with_tables(text, laid_out)
    text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return text.replace("\0", "")


def _scan_warning(pages: Sequence[int]) -> list[str]:
    if not pages:
        return []
    listed = ", ".join(map(str, pages[:_LISTED_PAGES]))
    if len(pages) > _LISTED_PAGES:
        listed += f" and {len(pages) - _LISTED_PAGES:,} more"
    return [f"These pages are pictures, perhaps scanned, and what they show is not read: {listed}."]


@contextmanager
def _complaints() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("pypdf"), BufferingHandler(capacity=100_000)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
