"""Visual question answering as classification: one sample per question, one class per answer."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from heatbox.errors import HeatboxError
from heatbox.records import Classes, Instance, Question, Sample, Split
from heatbox.utils.text import tokenize

_OTHER_ANSWER = "(another answer)"
_FULL_CREDIT_COUNT = 3  # the number of annotators who must agree with an answer


class VQARecord(NamedTuple):
    image: Sample  # with the question's id. Its instances, if any, localize the answer.
    text: str
    answers: Sequence[str]  # one per annotator, the accepted one first


def compute_vqa_accuracy(match_count: int, annotator_count: int) -> float:
    """Return the VQA accuracy of an answer, averaged over leave-one-out subsets of annotators."""
    if annotator_count <= _FULL_CREDIT_COUNT:
        return match_count / annotator_count
    reduced, full = (min(1, count / _FULL_CREDIT_COUNT) for count in (match_count - 1, match_count))
    return (match_count * reduced + (annotator_count - match_count) * full) / annotator_count


class VQACatalog:
    """The classes are the `max_answers` most frequent training answers, and one for all others."""

    def __init__(self, read_records: Callable[[Split], list[VQARecord]], max_answers: int) -> None:
        self._read_records, self._train_records = read_records, read_records("train")
        counts = Counter(record.answers[0] for record in self._train_records)
        by_frequency = sorted(counts, key=lambda name: (-counts[name], name))
        if len(names := sorted(by_frequency[: max(0, max_answers)])) < 2:
            raise HeatboxError(f"training requires at least 2 distinct answers, got {names}")
        self._labels = {name: label for label, name in enumerate(names)}
        self.classes = Classes((*names, _OTHER_ANSWER), (*names, _OTHER_ANSWER))

    @cached_property
    def vocabulary(self) -> list[str]:
        return sorted({word for record in self._train_records for word in tokenize(record.text)})

    def samples(self, split: Split) -> list[Sample]:
        """Questions with an out-of-vocabulary answer are excluded from `train` only."""
        if split == "train":
            records = self._train_records
            return [self._create_sample(r) for r in records if r.answers[0] in self._labels]
        return [self._create_sample(record) for record in self._read_records(split)]

    def _create_sample(self, record: VQARecord) -> Sample:
        label = self._labels.get(record.answers[0], len(self._labels))
        counts = Counter(self._labels[name] for name in record.answers if name in self._labels)
        credits = {
            answer: compute_vqa_accuracy(count, len(record.answers))
            for answer, count in counts.items()
        }
        instances = tuple(Instance(label, instance.box) for instance in record.image.instances)
        question = Question(record.text, credits)
        return record.image._replace(labels=(label,), instances=instances, question=question)
