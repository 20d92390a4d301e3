"""Flags text that looks like personal data, so that a reviewer looks twice before approving it."""

import re
import unicodedata

# `\b` does not separate Chinese from digits, and bounded repeats keep every search linear.
_START = r"(?<![0-9A-Za-z])"
_END = r"(?![0-9A-Za-z])"
_DATE = r"(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
_STREETS = "Street|St|Avenue|Ave|Road|Rd|Drive|Dr|Lane|Ln|Boulevard|Blvd|Way|Court|Place|Highway"
_PHONES = (
    r"\+\d{1,3}(?:[ .-]?\(?\d\)?){7,12}",
    r"1[3-9]\d[ -]?[\d*]{4}[ -]?\d{4}",  # Chinese mobile
    r"\(?0\d{2,3}\)?[ -]?\d{3,4} ?\d{4}",  # Chinese landline
    r"(?:1[ .-]?)?\(?\d{3}\)?[ .-]?\d{3}[ .-]\d{4}",  # North American
    r"(?:(?i:phone|tel|mobile|call)|电话|手机)\D{0,20}\d(?:[ .-]?\d){6,11}",
)
# In order: what one kind has matched is not offered to the next.
_KINDS = {
    "email": r"[\w.+-]{1,64}@[A-Za-z0-9-]{1,63}(?:\.[A-Za-z]{2,24}){1,4}",
    "id_number": (
        rf"{_START}(?:[1-9]\d{{5}}(?:(?:18|19|20)\d\d{_DATE}\d{{3}}[\dXx]|\d\d{_DATE}\d{{3}})"
        rf"|\d{{3}}-\d\d-\d{{4}}){_END}"
    ),
    "bank_account": rf"{_START}[A-Z]{{2}}\d\d(?: ?[A-Z0-9]{{4}}){{3,7}}(?: ?\d{{1,3}})?{_END}",
    "payment_card": (
        rf"{_START}[2-6]\d{{3}}(?:[ -]?\d){{9,15}}{_END}|(?i:ending (?:in|with)) \d{{4}}"
    ),
    "ip_address": rf"{_START}{_OCTET}(?:\.{_OCTET}){{3}}{_END}",
    "phone": rf"{_START}(?:{'|'.join(_PHONES)}){_END}",
    "address": (
        rf"{_START}\d{{1,6}} (?:[A-Z0-9][\w.]{{0,20}} ){{1,4}}(?:{_STREETS}){_END}"
        r"|[路街道巷胡同村][\u4e00-\u9fff]{0,3}\d{1,5}号"
    ),
    "name": (
        r"\b(?:Mr|Mrs|Ms|Miss|Dr)\.? [A-Z][a-z]+"
        r"|\b(?:Dear|Hi|Hello|Thanks|Thank you),? (?!I\b)[A-Z][a-z]+(?: [A-Z][a-z]+)?[,.!]"
        r"|[\u4e00-\u9fff](?<![位的好，])(?:先生|女士)"
    ),
    "identifier": rf"{_START}[A-Za-z]{{0,4}}\d{{7,30}}{_END}|[A-Za-z]{{2}}_\d{{3,30}}",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}

KINDS = tuple(_KINDS)


def personal_data_flags(text: str) -> tuple[str, ...]:
    """Those of KINDS that `text` seems to contain. Look-alikes are flagged too."""
    text = unicodedata.normalize("NFKC", text)
    flags = []
    for kind, pattern in _PATTERNS.items():
        text, count = pattern.subn("\n", text)
        if count:
            flags.append(kind)
    return tuple(flags)
