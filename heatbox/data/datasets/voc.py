"""PASCAL VOC 2007 and 2012 (Everingham et al. 2010)."""

from pathlib import Path
from typing import Literal

from heatbox.data.catalog import carve
from heatbox.data.formats.voc_xml import convert_voc_box, read_voc_xml
from heatbox.errors import HeatboxError
from heatbox.io.delimited import LookupTable
from heatbox.io.downloads import Archive, DatasetSource
from heatbox.records import Classes, Instance, Sample, Split

Year = Literal[2007, 2012]

NAMES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip
_MD5 = {
    2007: {
        "VOCtrainval_06-Nov-2007.tar": "c52e279531787c972589f7e41ab4ae64",
        "VOCtest_06-Nov-2007.tar": "b6e924de25625d8de591ea690078ad9f",
    },
    2012: {"VOCtrainval_11-May-2012.tar": "6cd6e144f989b92b3379bac3b3de84fd"},
}


def get_source(year: Year) -> DatasetSource:
    url = f"https://thor.robots.ox.ac.uk/pascal/VOC/voc{year}"
    return DatasetSource(
        f"VOC {year}",
        subdirectories=(f"VOCdevkit/VOC{year}", f"VOC{year}"),
        markers=("ImageSets/Main",),
        archives=tuple(Archive(name, f"{url}/{name}", md5) for name, md5 in _MD5[year].items()),
        instructions=(
            f"Pass --data.download true, or get {' and '.join(_MD5[year])} from {url} and set "
            f"--data.root to their directory, or to VOC{year} (JPEGImages/, Annotations/, "
            "ImageSets/Main/)."
        ),
    )


class VOCCatalog:
    """VOC 2012 publishes no test annotations, so its official `val` list is `test` here."""

    classes = Classes(NAMES, NAMES, multilabel=True)

    def __init__(
        self,
        directory: Path,
        year: Year = 2007,
        val_fraction: float | None = None,
        split_seed: int = 0,
    ) -> None:
        if directory.name in ("VOC2007", "VOC2012") and directory.name != f"VOC{year}":
            raise HeatboxError(
                f"--data.year must be {directory.name[3:]} for {directory}, got {year}"
            )
        self.directory, self.year, self.split_seed = directory, year, split_seed
        self.val_fraction = 0.1 if val_fraction is None and year == 2012 else val_fraction

    def samples(self, split: Split, located: bool = False) -> list[Sample]:
        if split == "test":
            ids = self._read_ids("test" if self.year == 2007 else "val")
        elif self.val_fraction is None:
            ids = self._read_ids(split)
        else:
            trainval_ids = self._read_ids("trainval" if self.year == 2007 else "train")
            samples = [self._read_sample(image_id, located=False) for image_id in trainval_ids]
            ids = [s.id for s in carve(samples, split, self.val_fraction, self.split_seed)]
        return [self._read_sample(image_id, located or split != "train") for image_id in ids]

    def _read_ids(self, name: str) -> list[str]:
        return list(LookupTable(self.directory / "ImageSets" / "Main" / f"{name}.txt", str).rows)

    def _read_sample(self, image_id: str, located: bool) -> Sample:
        path = self.directory / "Annotations" / f"{image_id}.xml"
        xml = read_voc_xml(path, with_boxes=located)
        easy, present, instances = set(), set(), []
        for name, box, difficult, _ in xml.objects:
            if name.lower() not in NAMES:
                raise HeatboxError(f"{path}: {name!r} is not one of VOC's classes")
            label = NAMES.index(name.lower())
            present.add(label)
            if not difficult:
                easy.add(label)
            if box:
                instances.append(Instance(label, convert_voc_box(box, clamp=False), difficult))
        mask = self.directory / "SegmentationClass" / f"{image_id}.png"
        return Sample(
            image_id,
            str(self.directory / "JPEGImages" / f"{image_id}.jpg"),
            labels=tuple(sorted(easy)),
            ignored_labels=tuple(sorted(present - easy)),
            instances=tuple(instances),
            size=xml.size,
            mask=str(mask) if located and mask.exists() else None,
        )
