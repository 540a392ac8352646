"""Writers of tiny datasets in the layouts of the real ones."""

import numpy as np
from PIL import Image
from scipy.io import savemat

SIZE = (60, 40)
SYNSETS = {
    "n01440764": "tench, Tinca tinca",
    "n02102040": "English springer",
    "n03888257": "parachute",
}


def write_lines(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def write_random_image(path, mode="RGB", size=SIZE, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size).convert(mode).save(path, **options)
    return path


def write_voc_xml(path, objects, size=SIZE):
    """Write (name, box) or (name, box, difficult) objects, each with a <part>."""

    def format_box(box):
        return (
            "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(
                *box
            )
        )

    return write_lines(
        path,
        "<annotation><size><width>{}</width><height>{}</height></size>".format(*size),
        *(
            f"<object><part><name>hand</name>{format_box((1, 1, 2, 2))}</part><name>{name}</name>"
            f"<difficult>{int(any(difficult))}</difficult>{format_box(box)}</object>"
            for name, box, *difficult in objects
        ),
        "</annotation>",
    )


def write_cub(parent):
    """Write 3 classes of 10 training and 2 test images, with sparse ids. One is grayscale."""
    root = parent / "CUB_200_2011"
    classes = {1: "001.Black_Tern", 2: "002.Blue_Jay", 5: "005.Crested_Auklet"}
    rows = [
        (3 * (12 * c + i), c, f"{name}/bird {i}.jpg", i < 10)
        for c, name in classes.items()
        for i in range(12)
    ]
    for key, _, name, _ in rows:
        write_random_image(root / "images" / name, "L" if key == 36 else "RGB", seed=key)
    write_lines(root / "classes.txt", *(f"{key} {name}" for key, name in classes.items()))
    write_lines(root / "images.txt", *(f"{key} {name}" for key, _, name, _ in rows))
    write_lines(root / "image_class_labels.txt", *(f"{key} {label}" for key, label, *_ in rows))
    write_lines(root / "train_test_split.txt", *(f"{key} {int(train)}" for key, *_, train in rows))
    write_lines(root / "bounding_boxes.txt", *(f"{key} 10.0 5.0 30.0 20.0" for key, *_ in rows))
    return root


IMAGENET_BOXES = [(1, 2, 20, 30), (25, 5, 55, 35)]


def write_imagenet(root, *parts):
    """Write 6 validation images whose classes cycle through SYNSETS, and the optional `parts`."""
    data = root / "ILSVRC/Data/CLS-LOC" if "kaggle" in parts else root
    val = {f"ILSVRC2012_val_{n + 1:08d}": list(SYNSETS)[n % 3] for n in range(6)}
    for seed, (key, synset) in enumerate(val.items()):
        directory = data / "val" / (synset if "sorted" in parts else "")
        mode, image_format = [("CMYK", "JPEG"), ("RGBA", "PNG"), ("RGB", "JPEG")][seed % 3]
        write_random_image(directory / f"{key}.JPEG", mode, seed=seed, format=image_format)
        if "xml" in parts:
            objects = [(synset, box) for box in IMAGENET_BOXES]
            write_voc_xml(root / "ILSVRC/Annotations/CLS-LOC/val" / f"{key}.xml", objects)
    if "train" in parts:
        for synset in SYNSETS:
            for n in range(4):
                write_random_image(data / "train" / synset / f"{synset}_{n}.JPEG", seed=n)
    if "mapping" in parts:
        write_lines(root / "LOC_synset_mapping.txt", *(f"{k} {v}" for k, v in SYNSETS.items()))
    if "csv" in parts:
        prediction_strings = {
            s: "".join(f"{s} {a} {b} {c} {d} " for a, b, c, d in IMAGENET_BOXES) for s in SYNSETS
        }
        rows = (f"{key},{prediction_strings[synset]}" for key, synset in reversed(val.items()))
        write_lines(root / "LOC_val_solution.csv", "ImageId,PredictionString", *rows)
    if "devkit" in parts:
        numbers = dict(zip(SYNSETS, (3, 1, 2), strict=True))
        directory = root / "ILSVRC2012_devkit_t12/data"
        write_lines(
            directory / "ILSVRC2012_validation_ground_truth.txt",
            *(numbers[s] for s in val.values()),
        )
        rows = sorted((number, synset) for synset, number in numbers.items())
        savemat(
            directory / "meta.mat",
            {"synsets": np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O")])},
        )
    return root


def write_voc(parent, year=2007):
    """Write 18 images with a cat and a difficult dog. Odd ones also have a person and a mask."""
    root = parent / "VOCdevkit" / f"VOC{year}"
    ids = [f"{n:06d}" for n in range(18)]
    for n, key in enumerate(ids):
        write_random_image(root / "JPEGImages" / f"{key}.jpg", seed=n)
        objects = [("cat", (1, 1, "45.70000076293945", 20)), ("dog", (5, 5, 9, 9), True)]
        write_voc_xml(
            root / "Annotations" / f"{key}.xml", objects + [("person", (31, 21, 60, 40))] * (n % 2)
        )
        if n % 2:
            mask = np.zeros(SIZE[::-1], np.uint8)
            mask[:20, :45], mask[20:, 30:], mask[20] = 8, 15, 255
            image = Image.fromarray(mask)
            image.putpalette(bytes(range(256)) * 3)
            (root / "SegmentationClass").mkdir(exist_ok=True)
            image.save(root / "SegmentationClass" / f"{key}.png")
    lists = {"train": ids[:10], "val": ids[10:14], "trainval": ids[:14], "test": ids[14:]}
    for name, members in lists.items():
        if name != "test" or year == 2007:
            write_lines(root / "ImageSets/Main" / f"{name}.txt", *members)
    return root
