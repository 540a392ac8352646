"""CSV annotation tables, with inference of the delimiter, the header and each column's role."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

from heatbox.data.formats.annotation import (
    ImageAnnotation,
    ObjectAnnotation,
    infer_file_split,
    parse_split_name,
)
from heatbox.data.formats.csv_labels import parse_indicator_columns, split_label_cells
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.delimited import Row, parse_float, parse_int, tokenize_rows, validate_box
from heatbox.io.images import is_image_name
from heatbox.io.readers import read_text
from heatbox.records import Box
from heatbox.utils.text import normalize_name

_IMAGE_HEADER = re.compile("file|image|img|path|photo|picture")
_LABEL_HEADERS = (
    "label", "labels", "class", "classes", "classname", "category", "categories", "tags",
    "labelname", "species", "breed", "target",
)  # fmt: skip
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
_BOX_HEADERS = (("xmin", "x0"), ("ymin", "y0"), ("xmax", "x1"), ("ymax", "y1"))
_DELIMITERS = ",;\t|"
_SAMPLE_ROW_COUNT = 50


class AnnotationTable:
    """A tokenized table. If no column names images, `image_column` is None and it has no rows."""

    def __init__(self, path: Path, resolver: ImagePathResolver) -> None:
        self.path, self.resolver = path, resolver
        self.is_label_column_inferred = False
        with wrap_read_errors(path, csv.Error):
            lines = io.StringIO(self._preprocess_text(read_text(path)), newline="").readlines()
            scores = {d: self._score_columns(tokenize_rows(lines, d)) for d in _DELIMITERS}
            delimiter = max(scores, key=lambda d: max(scores[d].values(), default=0))
            rows = list(tokenize_rows(lines, delimiter))
        min_score = 0.8 * max(scores[delimiter].values(), default=0)
        candidates = sorted(c for c, score in scores[delimiter].items() if score >= min_score > 0)
        self.image_column: int | None = None
        if candidates:
            self._validate_quotes(rows)
            self.header, self.rows = self._split_header(rows, candidates)
            self.image_column = self._select_image_column(candidates)

    def parse_annotations(self) -> Iterator[ImageAnnotation]:
        assert self.image_column is not None
        split_column = self._find_split_column()
        box_columns = [self._find_column(*headers) for headers in _BOX_HEADERS]
        size_columns = [self._find_column("width"), self._find_column("height")]
        labels = self._parse_labels({self.image_column, split_column, *box_columns, *size_columns})
        boxes = [self._parse_box(row, box_columns) for row in self.rows]
        is_normalized = all(max(box) <= 1 for box in boxes if box)
        for (line_number, cells), names, box in zip(self.rows, labels, boxes, strict=True):
            with wrap_read_errors(f"{self.path}, line {line_number}"):
                split_name = "" if split_column is None else cells[split_column]
                if split_name and not parse_split_name(split_name):
                    raise ValueError(f"split must be train, val or test, got {split_name!r}")
                if not cells[self.image_column]:
                    raise ValueError("the image name is empty")
                size = (1, 1) if is_normalized else _parse_image_size(cells, size_columns, box)
            split = parse_split_name(split_name) or infer_file_split(self.path)
            image = self.resolver.resolve_image(cells[self.image_column], self.path, split)
            objects = [ObjectAnnotation(name, box) for name in names]
            yield ImageAnnotation(image, objects, self.path, split, size)

    def _preprocess_text(self, text: str) -> str:
        return text

    def _score_image_name(self, cell: str) -> int:
        """Score 2 for matching an image file, and 1 for having an image extension."""
        exists = bool(cell and self.resolver.find_candidates(cell, self.path))
        return 2 * exists + is_image_name(cell.lstrip("./\\"))

    def _score_columns(self, rows: Iterable[Row]) -> Counter[int]:
        """Score unique cells only: numeric labels may match numeric file names, but they repeat."""
        scores: Counter[int] = Counter()
        sample = (cells for _, cells in islice(rows, _SAMPLE_ROW_COUNT) if len(cells) > 1)
        for column, cell in {entry for cells in sample for entry in enumerate(cells)}:
            scores[column] += self._score_image_name(cell)
        return scores

    def _validate_quotes(self, rows: list[Row]) -> None:
        """Reject an unclosed quote, which merges the following rows into one cell."""
        for line, cells in rows:
            merged_rows = (row for cell in cells for row in cell.splitlines()[1:])
            merged_cells = (c for row in merged_rows for c in re.split(f"[{_DELIMITERS}]", row))
            if any(self._score_image_name(cell) > 2 for cell in merged_cells):
                raise HeatboxError(f"{self.path}: a quote before line {line} is never closed")

    def _split_header(self, rows: list[Row], candidates: list[int]) -> tuple[list[str], list[Row]]:
        """Return the header, whose cells are empty if there is none, and the data rows."""
        column_count = max(len(cells) for _, cells in rows)
        rows = [(number, cells + [""] * (column_count - len(cells))) for number, cells in rows]
        table = [cells for _, cells in rows]
        start = next(
            index
            for index, cells in enumerate(table)
            if any(self._score_image_name(cells[column]) for column in candidates)
        )
        has_label_header = any(_normalize_header(cell) in _LABEL_HEADERS for cell in table[start])
        if has_label_header and not any(map(is_image_name, table[start])):
            start += 1  # the header `image` matched a file named image.jpg
        preceding = [index for index in range(start) if sum(map(bool, table[index])) > 1]
        # A row that repeats a later row's label is a data row whose image is missing.
        while preceding and any(
            cell and not _is_known_header(cell) and cell in (row[column] for row in table[start:])
            for column, cell in enumerate(table[preceding[-1]])
        ):
            start = preceding.pop()
        return table[preceding[-1]] if preceding else [""] * column_count, rows[start:]

    def _select_image_column(self, candidates: list[int]) -> int:
        """If files are numbered, a column of row indices also matches images."""
        for is_likely in (
            lambda column: _IMAGE_HEADER.search(_normalize_header(self.header[column])),
            lambda column: _normalize_header(self.header[column]) not in _LABEL_HEADERS,
            lambda column: not self._is_index_column(column),
        ):
            candidates = [column for column in candidates if is_likely(column)] or candidates
        samples = (self._get_cells(column)[:_SAMPLE_ROW_COUNT] for column in candidates)
        matches = ([self.resolver.find_candidates(c, self.path) for c in s] for s in samples)
        if any(left != right for left, right in pairwise(matches)):
            raise HeatboxError(f"{self.path}: several columns match images. Name one `file`.")
        return candidates[0]

    def _get_cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    def _is_index_column(self, column: int) -> bool:
        cells = self._get_cells(column)
        return all(map(str.isdecimal, cells)) and all(int(b) > int(a) for a, b in pairwise(cells))

    def _find_column(self, *names: str) -> int | None:
        header = list(map(_normalize_header, self.header))
        return next((header.index(name) for name in names if name in header), None)

    def _find_split_column(self) -> int | None:
        if (column := self._find_column(*_SPLIT_HEADERS)) is not None:
            return column
        for column in range(len(self.header)):
            splits = set(map(parse_split_name, set(self._get_cells(column))))
            if len(splits) > 1 and None not in splits:
                return column
        return None

    def _parse_box(self, row: Row, box_columns: list[int | None]) -> Box | None:
        line_number, cells = row
        values = [cells[column].replace(",", ".") for column in box_columns if column is not None]
        if not any(values):
            return None
        with wrap_read_errors(source := f"{self.path}, line {line_number}"):
            if len(values) < len(box_columns):
                raise ValueError("a bounding box requires the columns xmin, ymin, xmax and ymax")
            return validate_box(source, *map(parse_float, values))

    def _parse_labels(self, assigned_columns: set[int | None]) -> list[list[str]]:
        columns = [c for c in range(len(self.header)) if c not in assigned_columns]
        columns = [column for column in columns if any(self._get_cells(column))]
        if (column := self._find_column(*_LABEL_HEADERS)) is not None:
            # An unquoted list of labels overflows into unnamed trailing columns.
            overflow = [] if any(self.header[column + 1 :]) else [c for c in columns if c > column]
            parts = zip(*map(self._get_cells, [column, *overflow]), strict=True)
            cells = [";".join(filter(None, row_parts)) for row_parts in parts]
            return split_label_cells(cells, _normalize_header(self.header[column]), self.path)
        columns = [column for column in columns if not self._is_index_column(column)] or columns
        if len(columns) == 1:
            self.is_label_column_inferred = bool(self.header[columns[0]])
            return split_label_cells(self._get_cells(columns[0]), "", self.path)
        if labels := parse_indicator_columns({self.header[c]: self._get_cells(c) for c in columns}):
            return labels
        raise HeatboxError(
            f"{self.path}: cannot infer which column has the labels. Name it `label`, or use one "
            "column of 0 and 1 per class."
        )


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(cell))


def _is_known_header(cell: str) -> bool:
    name = _normalize_header(cell)
    return name in _LABEL_HEADERS or bool(_IMAGE_HEADER.search(name))


def _parse_image_size(
    cells: list[str], size_columns: list[int | None], box: Box | None
) -> tuple[int, int] | None:
    """Return `(width, height)`, or None if they are missing or are the size of `box`."""
    values = [cells[column].replace(",", ".") for column in size_columns if column is not None]
    if not box or len(values) < 2 or not all(values):
        return None
    lengths = zip(map(parse_float, values), (box[2] - box[0], box[3] - box[1]), strict=True)
    if all(abs(length - box_length) <= 1 for length, box_length in lengths):
        return None
    return parse_int(values[0]), parse_int(values[1])
