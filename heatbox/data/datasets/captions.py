"""Image-level labels derived from captions: each phrase is a class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from heatbox.data.formats.annotation import ObjectAnnotation
from heatbox.data.formats.autodetect import Annotations
from heatbox.data.formats.captions import read_captions
from heatbox.data.formats.path_resolver import ImagePathResolver
from heatbox.data.formats.split_lists import read_split_lists
from heatbox.errors import HeatboxError
from heatbox.records import Classes, Sample
from heatbox.utils.text import tokenize


class PhraseMatcher:
    """An image is positive if a caption has the phrase, and negative if none has any of its words.

    Args:
        min_image_count: The minimum number of positives, and of negatives, per phrase.
    """

    def __init__(self, phrases: Sequence[str], min_image_count: int) -> None:
        self._words = {" ".join(words): words for words in map(tokenize, phrases)}
        if not (phrases and all(self._words)):
            raise HeatboxError(f"--data.phrases must be like '[red bus, snow]', got {phrases}")
        self.names, self._min_image_count = tuple(self._words), max(1, min_image_count)

    def match_captions(self, captions: Iterable[ObjectAnnotation]) -> list[ObjectAnnotation]:
        """Return the phrases that occur in `captions`. A partial match is `difficult`."""
        matches = []
        for caption in captions:
            words = tokenize(caption.name)
            for name, phrase_words in self._words.items():
                if f" {name} " in f" {' '.join(words)} ":
                    matches.append(ObjectAnnotation(name, caption.box))
                elif set(phrase_words) & set(words):
                    matches.append(ObjectAnnotation(name, difficult=True))
        return matches

    def validate_counts(self, images: Sequence[Sequence[ObjectAnnotation]], source: str) -> None:
        """Raise `HeatboxError` if a phrase has too few positives or negatives among `images`."""
        matched = Counter(name for objects in images for name in {obj.name for obj in objects})
        positives = Counter(n for i in images for n in {obj.name for obj in i if not obj.difficult})
        for name in self.names:
            if min(positives[name], len(images) - matched[name]) < self._min_image_count:
                raise HeatboxError(
                    f"{source}: of {len(images)} captioned images, {positives[name]} have the "
                    f"phrase {name!r}, {matched[name] - positives[name]} only some of its words, "
                    f"and {len(images) - matched[name]} none. The first and last counts must be at "
                    f"least {self._min_image_count} (--data.fewest)."
                )

    def validate_train_counts(self, samples: Sequence[Sample], classes: Classes) -> None:
        images = [
            [
                ObjectAnnotation(classes.names[label], difficult=label in sample.ignored_labels)
                for label in sample.labels + sample.ignored_labels
            ]
            for sample in samples
        ]
        self.validate_counts(images, "the training split")

    def read(
        self, files: Sequence[Path], base: Path, resolver: ImagePathResolver, *_: object
    ) -> Annotations:
        """Read captions as phrase labels, with the signature of `read_annotations`."""
        try:
            captions = read_captions(files, resolver)
        except HeatboxError as error:
            hint = ". If it is not the caption file, set --data.labels."
            raise HeatboxError(f"{error}{hint * (len(files) > 1)}") from error
        if not captions:
            raise HeatboxError(f"{base} has no caption table or COCO JSON for these images")
        captioned = (entry for entries in captions.values() for entry in entries if entry.objects)
        entries = [
            entry._replace(objects=self.match_captions(entry.objects)) for entry in captioned
        ]
        matches: dict[Path, list[ObjectAnnotation]] = {}
        for entry in entries:
            matches.setdefault(entry.image, []).extend(entry.objects)
        self.validate_counts(list(matches.values()), ", ".join(map(str, list(captions)[:3])))
        split_entries = read_split_lists([path for path in files if path not in captions], resolver)
        return Annotations("captions", entries, list(split_entries), list(captions))
