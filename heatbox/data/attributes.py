"""Class attribute tables for zero-shot learning: one numeric vector per class."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from heatbox.errors import HeatboxError, format_suggestion, wrap_read_errors
from heatbox.io.delimited import CLASS_HEADERS, Row, parse_float, read_cells
from heatbox.records import Classes
from heatbox.utils.text import normalize_name

_BOOLEANS = {"yes": "1", "y": "1", "true": "1", "no": "0", "n": "0", "false": "0"}
_MAX_MAGNITUDE = 1e15
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class Attributes(NamedTuple):
    path: Path
    rows: tuple[str, ...]  # class names
    columns: tuple[str, ...]  # attribute names, which are empty if there is no header
    values: NDArray[np.float32]  # (len(rows), len(columns))

    def select_classes(self, classes: Classes) -> Attributes:
        """Reorder the rows to match `classes`. Raises `HeatboxError` unless they are one-to-one."""
        labels_by_name = classes.by_name()
        for name in self.rows:
            if normalize_name(name) not in labels_by_name:
                hint = format_suggestion(name, classes.names)
                raise HeatboxError(f"{self.path} describes {name!r}, which has no images.{hint}")
        labels = [labels_by_name[normalize_name(name)] for name in self.rows]
        counts = np.bincount(labels, minlength=len(classes))
        for name, count in zip(classes.names, counts, strict=True):
            if count != 1:
                raise HeatboxError(f"{self.path} has {count or 'no'} rows for the class {name!r}")
        return self._replace(rows=classes.names, values=self.values[np.argsort(labels)])

    def select_columns(self, columns: Sequence[str]) -> NDArray[np.float32]:
        """Return the values of a model's `columns`: by name if both are named, else by index."""
        if not (all(columns) and all(self.columns)):
            if (count := len(self.columns)) != len(columns):
                raise HeatboxError(f"{self.path} must have {len(columns)} attributes, got {count}")
            return self.values
        indices = {normalize_name(name): index for index, name in enumerate(self.columns)}
        if missing := [name for name in columns if normalize_name(name) not in indices]:
            raise HeatboxError(f"{self.path} lacks the model's attribute {missing[0]!r}")
        return self.values[:, [indices[normalize_name(name)] for name in columns]]


def read_attributes(path: Path) -> Attributes:
    """Read rows of a class name and its attribute values, after an optional title and header."""
    rows = list(read_cells(path))
    if all(len(cells) == 1 for _, cells in rows):
        rows = list(read_cells(path, whitespace=True))
    columns, rows = _split_header(rows)
    comma_cells = [cell for _, cells in rows for cell in cells[1:] if "," in cell]
    if comma_cells and all(map(_THOUSANDS.fullmatch, comma_cells)):
        raise HeatboxError(f"{path}: the comma in {comma_cells[0]} may mark thousands or decimals")
    if all(len(cells) <= 1 for _, cells in rows):
        raise HeatboxError(f"{path} has no row of a class name followed by attribute values")
    class_names, values = [], []
    column_count = len(columns) or max(len(cells) for _, cells in rows) - 1
    for line_number, (name, *cells) in rows:
        with wrap_read_errors(f"{path}, line {line_number}, class {name!r}"):
            if len(cells) != column_count or not name:
                raise ValueError(f"it has {len(cells)} values, expected a name and {column_count}")
            values.append([_parse_value(cell) for cell in cells])
        class_names.append(name)
    for axis, names in (("row", class_names), ("column", columns)):
        seen_names: set[str] = set()
        for name in names:
            if normalize_name(name) in seen_names:
                raise HeatboxError(f"{path} has more than one {axis} for {name!r}")
            seen_names.add(normalize_name(name))
    columns = columns or ("",) * column_count
    return Attributes(path, tuple(class_names), columns, np.array(values, np.float32))


def _split_header(rows: list[Row]) -> tuple[tuple[str, ...], list[Row]]:
    """Return the attribute names, if there is a header, and the data rows."""
    while len(rows) > 1 and _is_title(rows[0][1], rows[1][1]):
        del rows[0]
    if not (rows and _is_header(rows[0][1])):
        return (), rows
    header = rows.pop(0)[1]
    if _has_index_column(header, [cells for _, cells in rows]):
        header, rows = header[1:], [(line_number, cells[1:]) for line_number, cells in rows]
    is_one_short = all(len(cells) == len(header) + 1 for _, cells in rows)
    if is_one_short and normalize_name(header[0]) not in ("", *CLASS_HEADERS):
        return tuple(header), rows  # R writes no header cell above the row names
    return tuple(header[1:]), rows


def _parse_value(cell: str) -> float:
    if not cell:
        raise ValueError("a value is missing")
    value = parse_float(_BOOLEANS.get(normalize_name(cell), cell).replace(",", "."))
    if abs(value) > _MAX_MAGNITUDE:
        raise ValueError(f"a value's magnitude must be at most {_MAX_MAGNITUDE:g}, got {cell}")
    return value


def _is_value(cell: str) -> bool:
    try:
        _parse_value(cell)
    except ValueError:
        return False
    return True


def _has_index_column(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether the first column is the index that pandas writes."""
    if len(header) < 2 or header[0] or not all(cells[0].isdecimal() for cells in rows):
        return False
    second_column = (cell for cells in rows for cell in cells[1:2])
    return normalize_name(header[1]) in CLASS_HEADERS or not any(map(_is_value, second_column))


def _is_title(cells: list[str], next_cells: list[str]) -> bool:
    is_shorter = len(cells) < len(next_cells)
    return len(cells) == 1 or (is_shorter and _is_header(cells) and _is_header(next_cells))


def _is_header(cells: list[str]) -> bool:
    """A first row with any number is data, even if malformed, unless it has column indices."""
    first, *rest = cells
    indices = [[str(start + index) for index in range(len(rest))] for start in (0, 1)]
    numbers = [cell for cell in rest if _is_value(cell) and normalize_name(cell) not in _BOOLEANS]
    has_names = not (numbers or all(map(_is_value, rest)))
    has_indices = len(rest) > 3 and rest in indices
    return normalize_name(first) in ("", *CLASS_HEADERS) or has_indices or has_names
