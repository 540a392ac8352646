"""Tokenizer and typed readers for delimited text: CSV, TSV and whitespace-separated lists."""

import csv
import math
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.readers import read_text

Row = tuple[int, list[str]]  # line number and cells

CLASS_HEADERS = ("class", "classes", "label", "name", "class_name", "classname", "category")


def parse_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value


def parse_int(text: str) -> int:
    if not (value := parse_float(text)).is_integer():
        raise ValueError(f"{text} is not an integer")
    return int(value)


def tokenize_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yield the non-empty CSV rows of `lines`, with stripped cells. Raises `csv.Error`."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def read_cells(path: Path, whitespace: bool = False, max_cells: int = 0) -> Iterator[Row]:
    """Yield the non-empty rows of a file, without their trailing empty cells.

    Args:
        whitespace: Split at whitespace, instead of at a detected comma, semicolon or tab.
        max_cells: With `whitespace`, the cell at this count takes the rest of the line.
    """
    lines = read_text(path).splitlines()
    if whitespace:
        for line_number, line in enumerate(lines, 1):
            if cells := line.strip().split(maxsplit=max_cells - 1):
                yield line_number, cells
        return
    last_line = next((line for line in reversed(lines) if line.strip(",;\t ")), "")
    delimiter = max(";\t,", key=last_line.count)  # semicolons win a tie with decimal commas
    with wrap_read_errors(path, csv.Error):
        for line_number, cells in tokenize_rows(lines, delimiter):
            while not cells[-1]:
                cells.pop()
            yield line_number, cells


def read_rows(
    path: Path,
    *parsers: Callable[[str], Any],
    whitespace: bool = False,
    keys: Container[str] | None = None,
) -> Iterator[tuple[Any, ...]]:
    """Yield each row, converted by one parser per column. Titles and headers are skipped.

    Args:
        keys: Skip rows whose first cell is not among these. The first row is always validated.
    """
    in_body = False
    for line_number, cells in read_cells(path, whitespace, len(parsers)):
        if in_body and keys is not None and cells[0] not in keys:
            continue
        try:
            if len(cells) > len(parsers):
                raise ValueError(f"expected {len(parsers)} values, got {len(cells)}")
            padded = cells + [""] * (len(parsers) - len(cells))
            values = tuple(parse(cell) for parse, cell in zip(parsers, padded, strict=True))
        except ValueError as error:
            if not in_body and _is_header(cells):
                continue
            raise HeatboxError(f"{path}, line {line_number}: {error}: {cells}"[:400]) from error
        in_body = True
        yield values


def _is_header(cells: list[str]) -> bool:
    """Distinguish a header from a malformed first row, which has a number or starts with an id."""
    is_id = any(map(str.isdigit, cells[0])) and " " not in cells[0]
    return not is_id and not any(cell.lstrip("-").replace(".", "").isdigit() for cell in cells)


class LookupTable[Key]:
    """The result of `read_rows` by first column. A missing or conflicting key names the file."""

    def __init__(self, path: Path, *parsers: Callable[[str], Any], **options: Any) -> None:
        self.path = path
        self.rows: dict[Key, Any] = {}
        for key, *values in read_rows(path, *parsers, **options):
            value = values[0] if len(values) == 1 else tuple(values)
            if self.rows.setdefault(key, value) != value:
                raise HeatboxError(f"{path} has two different rows for {key}")

    def __getitem__(self, key: Key) -> Any:
        if key not in self.rows:
            raise HeatboxError(f"{self.path} has no row for {key}")
        return self.rows[key]


def validate_box(
    source: object, x0: float, y0: float, x1: float, y1: float
) -> tuple[float, float, float, float]:
    box = x0, y0, x1, y1
    if x1 < x0 or y1 < y0:
        raise HeatboxError(f"{source}: the bounding box {box} ends before it starts")
    return box
