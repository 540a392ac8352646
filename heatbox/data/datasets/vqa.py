"""Reader of the VQA dataset's JSON files (Antol et al. 2015), versions 1 and 2."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from heatbox.data.datasets.vqa_catalog import VQARecord
from heatbox.data.formats.annotation import infer_file_split, parse_split_name
from heatbox.data.splits import generate_splits, group_duplicates, validate_fractions
from heatbox.errors import HeatboxError, wrap_read_errors
from heatbox.io.discovery import is_input_image, walk_files
from heatbox.io.readers import read_text
from heatbox.records import Sample, Split
from heatbox.utils.text import normalize_name

EntriesById = dict[str, tuple[Path, dict[str, Any]]]  # question id -> (source file, entry)


class VQAReader:
    """Reads every question and annotation file under `root`, and splits by image.

    VQA publishes no test answers, so its `val` is `test` here unless there are test answers.
    """

    def __init__(self, root: Path, fractions: dict[Split, float], seed: int) -> None:
        if not root.is_dir():
            raise HeatboxError(f"root must be a directory, got {root}")
        validate_fractions(fractions)
        files = list(walk_files(root))
        self._images_by_number = defaultdict(list)
        for path in filter(is_input_image, files):
            if digits := re.search(r"\d+$", path.stem):
                self._images_by_number[digits[0].lstrip("0")].append(path)
        questions, annotations = _read_entries(p for p in files if p.suffix.lower() == ".json")
        if not annotations:
            raise HeatboxError(f"{root} has no VQA annotation JSON file")
        self._records: dict[str, list[VQARecord]] = defaultdict(list)
        given_splits: dict[str, Split | None] = {}
        for question_id, (source, annotation) in annotations.items():
            if question_id not in questions:
                raise HeatboxError(f"{source} answers the question {question_id}, which is unknown")
            location, question = f"{source}, question {question_id}", questions[question_id][1]
            with wrap_read_errors(location, KeyError, TypeError, AttributeError):
                split = infer_file_split(source) or _infer_directory_split(source, root)
                path = self._find_image(question["image_id"], split)
                image, split = str(path), split or _infer_directory_split(path, root)
                sample, text = Sample(question_id, image, ()), str(question["question"])
                self._records[image].append(VQARecord(sample, text, _parse_answers(annotation)))
                if given_splits.setdefault(image, split) != split:
                    raise ValueError(f"{image} is in more than one split")
        if "test" not in given_splits.values():
            given_splits = {image: "test" if s == "val" else s for image, s in given_splits.items()}
        self.given_splits = set(given_splits.values())
        # Ids are relative to `root`, so that moving the dataset does not change the splits.
        images = [Sample(Path(p).relative_to(root).as_posix(), p, ()) for p in given_splits]
        splits_by_id = {image.id: given_splits[image.path] for image in images}
        self._splits = generate_splits(group_duplicates(images), splits_by_id, fractions, seed)[0]

    def __call__(self, split: Split) -> list[VQARecord]:
        return [record for image in self._splits[split] for record in self._records[image.path]]

    def _find_image(self, image_id: object, split: Split | None) -> Path:
        paths = self._images_by_number.get(str(image_id).lstrip("0"), [])
        if len(paths) > 1:
            paths = [path for path in paths if parse_split_name(path.parent.name) == split] or paths
        if len(paths) != 1:
            raise ValueError(f"expected 1 image whose name ends in {image_id}, got {len(paths)}")
        return paths[0]


def _infer_directory_split(path: Path, root: Path) -> Split | None:
    return next(filter(None, map(parse_split_name, path.relative_to(root).parent.parts)), None)


def _read_entries(paths: Iterable[Path]) -> tuple[EntriesById, EntriesById]:
    sections: dict[str, EntriesById] = {"questions": {}, "annotations": {}}
    for path in paths:
        with wrap_read_errors(path, TypeError):
            content = json.loads(read_text(path))
            for section, entries in sections.items():
                items = content.get(section, []) if isinstance(content, dict) else []
                for entry in (entry for entry in items if "question_id" in entry):
                    source, first = entries.setdefault(str(entry["question_id"]), (path, entry))
                    if any(first[name] != entry[name] for name in first.keys() & entry.keys()):
                        raise ValueError(f"question {entry['question_id']} conflicts with {source}")
    return sections["questions"], sections["annotations"]


def _normalize_answer(answer: object) -> str:
    return " ".join(normalize_name(str(answer)).rstrip(".!").split())


def _parse_answers(annotation: dict[str, Any]) -> list[str]:
    """Return the normalized answers, with the accepted one first."""
    answers = [_normalize_answer(entry["answer"]) for entry in annotation.get("answers") or []]
    accepted = annotation.get("multiple_choice_answer")
    if accepted is None and not answers:
        raise ValueError("the annotation has no answer")
    accepted = max(answers, key=answers.count) if accepted is None else _normalize_answer(accepted)
    return sorted(answers, key=lambda name: name != accepted) if accepted in answers else [accepted]
