"""Escaping of names that an output format cannot represent."""

import re

_SURROGATES = re.compile(r"[\ud800-\udfff]")
# Characters that XML 1.0 forbids, and the carriage return, which parsers normalize.
_INVALID_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPED_BYTES = range(0xDC80, 0xDD00)  # how Python decodes file name bytes that are not UTF-8


def escape_surrogates(text: str) -> str:
    r"""Return `text` with each byte that is not UTF-8 as `\xNN`, so that it can be encoded."""
    return _SURROGATES.sub(_escape_character, text)


def escape_for_xml(text: str) -> str:
    """Return `text` with a backslash escape for each character that XML cannot contain."""
    return _INVALID_IN_XML.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code in _ESCAPED_BYTES:
        code -= 0xDC00
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"
