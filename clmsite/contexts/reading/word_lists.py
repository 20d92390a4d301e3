"""The numbers that Word puts before clauses. People cite them, but the text does not have them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from docx.oxml.ns import qn

Element = Any
"""One of lxml's."""

_PLACE = re.compile(r"%(\d)")
_ROMAN = {"c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


def value_of(parent: Element | None, tag: str, absent: str = "") -> str:
    child = None if parent is None else parent.find(qn(tag))
    return absent if child is None else child.get(qn("w:val"), "")


class Lists:
    def __init__(self, numbering: Iterable[Element]) -> None:
        self._levels: dict[tuple[str, int], Element] = {}
        self._lists: dict[str, str] = {}
        """Several lists may share a definition, and then count on from each other."""
        self._restarts: dict[tuple[str, int], int] = {}
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)
        for entry in numbering:
            for level in entry.findall(qn("w:lvl")):
                self._levels[entry.get(qn("w:abstractNumId")), _depth(level)] = level
            if list_id := entry.get(qn("w:numId")):
                self._lists[list_id] = value_of(entry, "w:abstractNumId")
            for override in entry.findall(qn("w:lvlOverride")):
                if start := value_of(override, "w:startOverride"):
                    self._restarts[list_id, _depth(override)] = int(start)

    def label(self, settings: Sequence[Element | None]) -> str:
        """Counts the next paragraph. `settings` are its own, and then those of its styles."""
        found = [each.find(qn("w:numPr")) for each in settings if each is not None]
        list_id, depth_text = (
            next(filter(None, (value_of(each, tag) for each in found)), "0")
            for tag in ("w:numId", "w:ilvl")
        )
        definition, depth = self._lists.get(list_id, ""), int(depth_text)
        level = self._levels.get((definition, depth))
        if level is None:
            return ""
        if value_of(level, "w:numFmt") == "bullet":
            return "  " * depth + "-"
        counts = self._counts[definition]
        following = counts[depth] + 1 if depth in counts else int(value_of(level, "w:start", "1"))
        counts[depth] = self._restarts.pop((list_id, depth), following)
        for deeper in [other for other in counts if other > depth]:
            del counts[deeper]

        def number(place: re.Match[str]) -> str:
            at = int(place[1]) - 1
            outer = self._levels.get((definition, at))
            count = counts.setdefault(at, int(value_of(outer, "w:start", "1")))
            return _spelt(count, value_of(outer, "w:numFmt"))

        return _PLACE.sub(number, value_of(level, "w:lvlText"))


def _depth(level: Element) -> int:
    return int(level.get(qn("w:ilvl"), 0))


def _spelt(count: int, style: str) -> str:
    text = str(count)
    if style.endswith("Letter") and 0 < count < 400:
        text = chr(ord("a") + (count - 1) % 26) * ((count + 25) // 26)
    elif style.endswith("Roman") and 0 < count < 400:
        text = ""
        for letters, value in _ROMAN.items():
            times, count = divmod(count, value)
            text += letters * times
    return text.upper() if style.startswith("upper") else text
