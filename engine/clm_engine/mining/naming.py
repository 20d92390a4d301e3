"""Readable names for placeholders and patterns."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from clm_engine.mining.corpus import UNSPACED
from clm_engine.mining.personal_data import personal_data_flags

_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_BY_SHAPE = {
    "time": r"\d{1,2}(?::\d\d){1,2}(?: ?[ap]\.?m\.?)?|\d{1,2} ?[ap]\.?m\.?|\d{1,2}点.{0,3}",
    "date": (
        rf"\d{{4}}-\d\d-\d\d|\d\d?/\d\d?/\d+|(?:{_MONTHS}) \d.{{0,12}}|\d.{{0,8}}(?:{_MONTHS})"
        r"|(?:next |this )?[a-z]{2,6}day(?: (?:next|this) week)?|tomorrow|.{1,7}月\d\d?[日号]"
    ),
    "amount": r"[$€£¥] ?[\d,.]+|[\d,.]+ ?(?:dollars|bucks|euros|元)",
    "number": r"\d{1,3}(?:[,.]\d+)*",
    "id": r"#?[\w-]*\d[\w-]*",
}
_CUES = {
    "电话": "phone",
    "地址": "address",
    "评分": "rating",
    "价格": "price",
    "门票": "price",
    "消费": "price",
    "订单": "order",
    "快递": "shipment",
    "时间": "time",
    "推荐": "name",
    "景点": "attraction",
    "酒店": "hotel",
    "餐馆": "restaurant",
}
_FILLERS = frozenset(
    re.split(
        r"\s",
        "a an and are as at be been by for from has have i in is it its my of on or our that the "
        "their there this to was we will with would you your",
    )
)
_LABELS = ("address", "price", "rating", "city", "name", "date", "time", "status", "fare", "cost")
_MAX_ID_CHARS = 48


def name_placeholders(literals: Sequence[str], values: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """`values` holds samples for each placeholder, and `literals` what comes before each."""
    used: Counter[str] = Counter()
    names = []
    for before, samples in zip(literals, values, strict=False):
        name = _name(before, samples)
        used[name] += 1
        names.append(name if used[name] == 1 else f"{name}_{used[name]}")
    return tuple(names)


def _name(before: str, samples: Sequence[str]) -> str:
    before = before[-60:]
    if key := re.search(r"\b([A-Za-z]\w*(?: \w+)?)[\"*]*: ?[\"*\[#$ ]*$", before, re.ASCII):
        return "_".join(word for word in key[1].lower().split() if word not in _FILLERS) or "value"
    kind = Counter(map(_kind, samples)).most_common(1)[0][0]
    if before.rstrip().endswith(tuple("$€£¥")):
        return "amount"
    label = _label(before)
    if kind == "id":
        return f"{label}_id" if label else "id"
    if kind in ("number", "name", "value") and (label in _LABELS or label in _CUES.values()):
        return label
    return kind


def _kind(value: str) -> str:
    if flags := [flag for flag in personal_data_flags(value) if flag != "identifier"]:
        return flags[0]
    for kind, shape in _BY_SHAPE.items():
        if re.fullmatch(shape, value, re.IGNORECASE | re.ASCII):
            return kind
    return "name" if value[:1].isupper() else "value"


def _label(before: str) -> str:
    """The last word that says something."""
    place, cue = max((before[-8:].rfind(cue), cue) for cue in _CUES)
    if place >= 0:
        return _CUES[cue]
    words = re.findall("[a-z]+", before.lower())[-4:]
    return next((w for w in reversed(words) if w not in _FILLERS and w not in ("id", "number")), "")


def suggest_id(text: str, taken: Container[str] = ()) -> str:
    """The first words of a pattern's text, joined by hyphens and unlike any id in `taken`."""
    text = re.sub(r"(?<!\{)\{\w+\}|['’]", lambda match: " " * (len(match[0]) > 1), text)
    # Ids appear in addresses and metrics, so numbers and e-mail addresses stay out of them.
    words = re.findall(r"[^\W\d_]+", re.sub(r"[!-~]{0,64}[@\d][!-~]*", " ", text).lower())
    base = ""
    for word in words[:6]:
        longer = f"{base}-{word}" if base else word
        if base and len(longer) > _MAX_ID_CHARS:
            break
        base = longer[:_MAX_ID_CHARS]
    if re.search(f"[{UNSPACED}]", base):
        base = base[:16].rstrip("-")
    base = base or "phrase"
    suggestion, number = base, 1
    while suggestion in taken:
        number += 1
        suggestion = f"{base}-{number}"
    return suggestion
