"""Millions of samples in a few blocks of memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from heatbox.records import Sample


class _StringArray:
    def __init__(self, strings: Sequence[str]) -> None:
        self._joined = "".join(strings)
        self._starts = np.cumsum([0, *map(len, strings)])

    def __getitem__(self, index: int) -> str:
        return self._joined[self._starts[index] : self._starts[index + 1]]

    def to_list(self) -> list[str]:
        return [self._joined[start:end] for start, end in pairwise(self._starts.tolist())]


class SampleIndex(Sequence[Sample]):
    """Forked workers share it, whereas reference counting would copy the pages of a list.

    Args:
        template_indices: For each sample, the template that it equals except for id and path.
    """

    def __init__(
        self,
        ids: Sequence[str],
        paths: Sequence[str],
        template_indices: Sequence[int],
        templates: Sequence[Sample],
    ) -> None:
        self._ids, self._paths = _StringArray(ids), _StringArray(paths)
        self._template_indices, self._templates = np.array(template_indices, np.int32), templates

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> SampleIndex:
        if isinstance(samples, cls):
            return samples
        templates: dict[object, tuple[int, Sample]] = {}
        template_indices = [
            templates.setdefault(_get_template_key(sample), (len(templates), sample))[0]
            for sample in samples
        ]
        ids, paths = [s.id for s in samples], [str(s.path) for s in samples]
        return cls(ids, paths, template_indices, [template for _, template in templates.values()])

    def __len__(self) -> int:
        return len(self._template_indices)

    def __getitem__(self, index: Any) -> Any:
        resolved_index = range(len(self))[index]
        if isinstance(resolved_index, range):
            return [self[n] for n in resolved_index]
        return Sample(
            self._ids[resolved_index],
            self._paths[resolved_index],
            *self._templates[self._template_indices[resolved_index]][2:],
        )

    def list_ids(self) -> list[str]:
        return self._ids.to_list()

    def list_paths(self) -> list[str]:
        return self._paths.to_list()

    def list_labels(self) -> list[tuple[int, ...]]:
        return [self._templates[index].labels for index in self._template_indices.tolist()]


def _get_template_key(s: Sample) -> object:
    return (
        (*s.labels,),
        (*s.ignored_labels,),
        s.size,
        s.mask,
        s.ignore_exif,
        id(s.instances),
        id(s.question),
    )
