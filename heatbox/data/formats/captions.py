"""Captions in CSV, Flickr and COCO files. Each is an `ObjectAnnotation` named by its text."""

import re
from collections.abc import Sequence
from pathlib import Path

from heatbox.data.formats.annotation import ImageAnnotation
from heatbox.data.formats.coco import parse_coco_annotations, read_coco
from heatbox.data.formats.csv_table import AnnotationTable
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.errors import HeatboxError

_CAPTION_HEADERS = ("caption", "captions", "text", "description", "comment", "sentence", "phrase")
_TWO_WORDS = re.compile(r"[^\W\d_]\W*\s\W*[^\W\d_]")


class _CaptionTable(AnnotationTable):
    def has_caption_header(self) -> bool:
        return self.image_column is not None and self._find_column(*_CAPTION_HEADERS) is not None

    def has_headerless_captions(self) -> bool:
        if (column := self.image_column) is None or any(self.header):
            return False
        other_cells = (cells[:column] + cells[column + 1 :] for _, cells in self.rows)
        return 2 * sum(any(map(_TWO_WORDS.search, cells)) for cells in other_cells) > len(self.rows)

    def _preprocess_text(self, text: str) -> str:
        return re.sub(r"(?m)^(\S+)#\d+\t", r"\1\t", text)  # Flickr appends a caption index

    def _parse_labels(self, assigned_columns: set[int | None]) -> list[list[str]]:
        columns = [c for c in range(len(self.header)) if c not in assigned_columns]
        overflow = [c for c in columns if not any(self.header[c:])]  # from unquoted commas
        column = self._find_column(*_CAPTION_HEADERS)
        can_overflow = column is None or not any(self.header[column + 1 :])
        captions = []
        for line_number, cells in self.rows:
            if not can_overflow and any(cells[c] for c in overflow):
                raise HeatboxError(f"{self.path}, line {line_number}: put the caption in quotes")
            text = " ".join(cells[c] for c in (columns if column is None else [column, *overflow]))
            captions.append([text] if text.strip() else [])
        return captions


def read_captions(
    files: Sequence[Path], resolver: ImagePathResolver
) -> dict[Path, list[ImageAnnotation]]:
    """Return the captions by file. Headerless tables are used only if no other file has any."""
    captions, headerless = {}, {}
    for path in files:
        if (suffix := path.suffix.lower()) not in (".csv", ".tsv", ".txt", ".json"):
            continue
        if suffix == ".json":
            if content := read_coco(path, captions=True):
                captions[path] = list(parse_coco_annotations(path, content, resolver))
        elif (table := _CaptionTable(path, resolver)).has_caption_header():
            captions[path] = list(table.parse_annotations())
        elif table.has_headerless_captions():
            headerless[path] = table
    return captions or {path: list(table.parse_annotations()) for path, table in headerless.items()}
