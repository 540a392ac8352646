"""Tokenization of captions and questions, and normalization of names."""

import re
import unicodedata


def tokenize(text: str) -> list[str]:
    """Split `text` into case-folded words, without punctuation."""
    return re.findall(r"[^\W_]+", normalize_name(text))


def normalize_name(name: str) -> str:
    """Return `name` stripped, case-folded and in NFC, since macOS decomposes accents."""
    return unicodedata.normalize("NFC", name.strip()).casefold()
