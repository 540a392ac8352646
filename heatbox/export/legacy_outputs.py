"""Results without digests, as heatbox 0.4.0 wrote them.

Not every edit of these files can be detected, so they are moved to a backup and never deleted.
"""

import json
from pathlib import Path

BACKUP_DIRECTORY = ".backup"
_ENTRY_KEYS = ["image", "width", "height", "objects"]
_OBJECT_KEYS = ["label", "score", "box", "shape"]


def has_heatbox_format(path: Path) -> bool:
    """Return whether a list of predictions has exactly the keys and layout that heatbox writes."""
    with path.open("rb") as file:
        if file.readline(3).rstrip() != b"[":
            return False
        for line in file:
            text = line.rstrip()
            if not _is_entry(text.removesuffix(b",")):
                return False
            if not text.endswith(b","):
                return file.read(4).rstrip() == b"]"
    return False


def _is_entry(text: bytes) -> bool:
    try:
        entry = json.loads(text)
        return (
            json.dumps(entry).encode() == text
            and list(entry) == _ENTRY_KEYS
            and all(list(item) == _OBJECT_KEYS[: len(item)] for item in entry["objects"])
        )
    except ValueError, TypeError, RecursionError:
        return False
