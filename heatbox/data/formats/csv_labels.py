"""Multi-label encodings in CSV tables: delimited lists and indicator columns."""

import re
from collections import Counter
from pathlib import Path

from heatbox.errors import HeatboxError
from heatbox.utils.text import normalize_name

_BOOLEANS = {"1": True, "1.0": True, "true": True, "yes": True, "x": True}
_BOOLEANS |= {"0": False, "0.0": False, "false": False, "no": False, "": False}
_INVALID_LABEL = re.compile(r"[\r\n]|^#(N/A|NAME\?|(REF|VALUE|NUM|NULL|DIV/0)!)$")


def split_label_cells(cells: list[str], header: str, path: Path) -> list[list[str]]:
    """Split each cell into labels. A comma delimits only if some part occurs in another cell."""
    values = set(cells)
    if invalid := min(filter(_INVALID_LABEL.search, values), default=None):
        raise HeatboxError(f"{path}: {invalid[:60]!r} is an error value or an unclosed quote")
    cells = [c[:-2] if c.endswith(".0") and c[:-2] in values else c for c in cells]  # 1.0 is 1
    if all(re.fullmatch(r"\[.*\]|", cell) for cell in cells):  # lists, as pandas writes them
        return [[n for p in cell[1:-1].split(",") if (n := p.strip(" '\""))] for cell in cells]
    unique_cells = set(map(normalize_name, cells))
    part_counts = Counter(part.strip() for cell in unique_cells for part in set(cell.split(",")))
    delimiter = r"[;|,]" if max(part_counts.values(), default=0) > 1 else r"[;|]"
    if not any(re.search(delimiter, cell) for cell in unique_cells):
        words = {word for cell in unique_cells if " " in cell for word in cell.split()}
        if header == "tags":
            delimiter = " "
        elif header in ("labels", "classes", "categories") and words & unique_cells:
            raise HeatboxError(
                f"{path}: the column {header!r} is ambiguous. Name it `tags` if spaces separate "
                "its labels, or else `label`."
            )
    return [list(filter(None, map(str.strip, re.split(delimiter, cell)))) for cell in cells]


def parse_indicator_columns(columns: dict[str, list[str]]) -> list[list[str]] | None:
    """Return each row's labels, or None unless every column is named and boolean."""
    values = {normalize_name(cell) for cells in columns.values() for cell in cells}
    if "" in columns or values - _BOOLEANS.keys():
        return None
    return [
        [name for name, cell in zip(columns, row, strict=True) if _BOOLEANS[normalize_name(cell)]]
        for row in zip(*columns.values(), strict=True)
    ]
