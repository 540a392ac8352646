"""Captions and questions for the synthetic scenes, with ground truth answers and boxes."""

from heatbox.data.datasets.captions import PhraseMatcher
from heatbox.data.datasets.vqa_catalog import VQARecord
from heatbox.data.formats.annotation import ObjectAnnotation
from heatbox.data.synthetic.scenes import ScenesCatalog
from heatbox.records import Classes, Instance, Sample, Split

# In the order of the scenes' classes.
_DESCRIPTIONS = (
    "upright lines", "level lines", "square checks", "round dots", "crossed lines", "zigzag lines",
)  # fmt: skip
_ANSWERS = {
    "What is the pattern called?": ("bars", "stripes", "checks", "dots", "lattice", "zigzag"),
    "Is it made of lines or of spots?": ("lines", "lines", "spots", "spots", "lines", "lines"),
    "Which way do its edges run?": ("down", "across", "both", "around", "aslant", "aslant"),
}


class CaptionedScenesCatalog:
    """Each object has a caption, such as "A patch of round dots."."""

    def __init__(self, scenes: ScenesCatalog, phrases: PhraseMatcher) -> None:
        self._scenes, self._phrases = scenes, phrases
        self.classes = Classes(phrases.names, phrases.names, multilabel=True)
        phrases.validate_counts([*map(self._match_phrases, scenes.samples("train"))], "the scenes")

    def samples(self, split: Split, located: bool = False) -> list[Sample]:
        samples, index = [], self.classes.names.index
        for sample in self._scenes.samples(split, located):
            matches = self._match_phrases(sample)
            labels = {index(match.name) for match in matches if not match.difficult}
            ignored = tuple(sorted({index(match.name) for match in matches} - labels))
            instances = tuple(
                Instance(index(match.name), match.box) for match in matches if match.box
            )
            fields = tuple(sorted(labels)), ignored, instances, sample.size
            samples.append(Sample(sample.id, sample.path, *fields))
        return samples

    def _match_phrases(self, sample: Sample) -> list[ObjectAnnotation]:
        boxes = {instance.label: instance.box for instance in sample.instances}
        captions = (
            ObjectAnnotation(f"A patch of {_DESCRIPTIONS[label]}.", boxes.get(label))
            for label in sample.labels
        )
        return self._phrases.match_captions(captions)


def generate_questions(scenes: ScenesCatalog, split: Split) -> list[VQARecord]:
    """Generate one question for each single-object scene."""
    records = []
    for index, sample in enumerate(scenes.samples(split)):
        question = list(_ANSWERS)[index // len(scenes.classes) % len(_ANSWERS)]
        answer = _ANSWERS[question][sample.labels[0]]
        records.append(VQARecord(sample._replace(mask=None), question, [answer]))
    return records
