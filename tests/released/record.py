"""Record a release's stored formats: python tests/released/record.py CHECKOUT ARCHIVE.tar.xz

CHECKOUT holds the release's source, which writes every file. The archive has generated images,
tiny seeded runs, interrupted runs, a sweep directory, and `expected.json` with the commands and
the release's own predictions. `tests/test_released.py` opens it with the current source.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

WORKING_DIRECTORY = Path("/tmp/heatbox-released")  # config.yaml stores absolute paths
COMMON = (
    "--trainer.accelerator=cpu --trainer.precision=32 --trainer.logger=false --pictures.count=0 "
    "--trainer.enable_progress_bar=false --trainer.max_epochs=2 --data.batch_size=8"
)
CNN = "--model.backbone=test_resnet --model.pretrained=false --model.image_size=32"
FROZEN = f"{CNN} --model.cut=3 --model.frozen=true"
VIT = "--model.backbone=test_vit --model.pretrained=false --model.image_size=128"
PHOTOS = "--data.root=photos --data.epoch_images=0 --data.val_fraction=0.2 --data.test_fraction=0.2"
SCENES = "--data.train_images=24 --data.val_images=8 --data.test_images=8"
CLASSIFIER = (
    "--stages.classifier.model.backbone=test_resnet --stages.classifier.model.cut=3 "
    "--stages.classifier.model.image_size=32 --stages.classifier.trainer.max_epochs=1 "
    "--stages.classifier.model.frozen=true"
)
GENERATOR = (
    "--model.generator=learned --stages.generator.model.widths=[1,2,2,2] "
    "--stages.generator.data.train_shapes=16 --stages.generator.data.val_shapes=8 "
    "--stages.generator.trainer.max_epochs=1"
)
FIT_OPTIONS = {
    "cam": f"--config=cam/scenes {CNN} --model.cut=3 {SCENES}",
    "cam_folder": f"--config=cam/folder {CNN} --model.cut=3 --model.output_stride=null {PHOTOS} "
    "--model.head=conv --model.head_channels=8 "
    "--trainer.check_val_every_n_epoch=1",
    "affinity": f"--config=affinity/folder {VIT} --model.head_channels=8 {PHOTOS}",
    "negatives": f"--config=affinity/folder {VIT} --model.head_channels=8 {PHOTOS} "
    "--data.negatives=class0",
    "refined": f"--config=affinity/scenes {VIT} --model.classifier=runs/cam {SCENES}",
    "bagnet": "--config=bagnet/scenes --model.image_size=48 --model.widths=[8,8,8,8] "
    f"--model.expansion=1 {SCENES}",
    "bag_of_features": f"--config=bag_of_features/scenes --model.image_size=48 --model.words=8 "
    f"{SCENES}",
    "gcnet": f"--config=gcnet/scenes {FROZEN} {SCENES} {CLASSIFIER} {GENERATOR}",
    "gcnet_stock": f"--config=gcnet/scenes {FROZEN} --model.classifier=test_resnet "
    "--data=datamodules.Folder --data.root=synsets --data.val_fraction=0.2",
    "probe": f"--config=probe/folder {CNN} --model.cut=3 {PHOTOS}",
    "rcnn": f"--config=rcnn/scenes {FROZEN} --model.proposals=30 --model.width=16 "
    f"--model.head_channels=4 --model.grid=2 {SCENES} --stages.finetune.trainer.max_epochs=1 "
    "--model.scorer=svm --model.regression=ridge --trainer.max_epochs=3",
    "relation": "--config=relation/glyphs --model.widths=[8,8,8,8] --model.relation_width=8 "
    "--data.train_characters=20 --data.val_characters=5 --data.test_characters=5 "
    "--data.epoch_episodes=4 --data.val_episodes=4 --data.test_episodes=4 --data.ways=5 "
    "--data.evaluate=[[5,1]]",
    "vqa": f"--config=vqa/scenes {CNN} --model.cut=3 {SCENES}",
    "zero_shot": f"--config=relation/folder_zero_shot {CNN} --model.relation_width=8 "
    "--data.root=photos --data.attributes=attributes.csv --data.epoch_images=0 "
    "--data.val_classes=[class2,class3] --data.test_classes=[class4,class5]",
}
INTERRUPTED = ("cam", "cam_folder", "gcnet", "rcnn", "relation")
LOAD_OPTIONS = {
    "relation": {"support": "photos"},
    "vqa": {"question": "What is the pattern called?"},
}
SWEEP = f"sweep sweeps/cam_scenes --run_dir=sweep {COMMON} {FROZEN} {SCENES}"
IMAGES = [f"photos/class{label}/0.jpg" for label in range(3)]
SYNSETS = ("n01440764", "n02102040")


def write_images():
    import numpy as np
    from heatbox.data.scenes import draw_scene
    from PIL import Image

    rng = np.random.default_rng(0)
    directories = [f"photos/class{label}" for label in range(6)]
    for label, directory in enumerate(directories + [f"synsets/{name}" for name in SYNSETS]):
        Path(directory).mkdir(parents=True)
        for index in range(8):
            image = Image.fromarray(draw_scene(rng, [label % 6])[0]).resize((60, 48))
            image.save(f"{directory}/{index}.jpg", quality=60)
    rows = [f"class{label},{label % 2},{label // 2},{label % 3}\n" for label in range(6)]
    Path("attributes.csv").write_text("class,odd,pair,third\n" + "".join(rows))


def record_interrupted_run(arguments, run_directory):
    """Stop the main trainer just after it has written its first last.ckpt."""
    from callbacks import Checkpoints
    from heatbox_cli.main import main

    save_last = Checkpoints._save_last

    def save_and_stop(self, trainer):
        save_last(self, trainer)
        if "stages" not in Path(trainer.default_root_dir).parts:
            raise KeyboardInterrupt

    Checkpoints._save_last = save_and_stop
    try:
        main([*arguments, f"--run_dir={run_directory}"])
    except SystemExit:
        assert Path(run_directory, "checkpoints/last.ckpt").exists()
    finally:
        Checkpoints._save_last = save_last


def record_predictions(model, load_options):
    import heatbox

    predictor = heatbox.load(model, "cpu", **load_options)
    if predictor.network.search:
        predictor.rule = type(predictor.rule)(0.0)
    predictor.top = 2
    return [
        result.as_dict()
        | {"map_means": [float(found.heatmap.scores.mean()) for found in result.found]}
        for result in predictor(IMAGES)
    ]


def record_release():
    import timm
    import torch

    from heatbox import runtime
    from heatbox_cli.main import main

    create_model = timm.create_model

    def create_binary_model(name, pretrained=False, **options):
        """Random weights of two values per tensor compress well. None are downloaded."""
        model = create_model(name, **options)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.data = parameter.sign() * parameter.abs().mean()
        return model

    timm.create_model = create_binary_model
    runtime.best_dtype = lambda _: torch.float32
    torch.set_num_threads(1)
    write_images()
    expected = {"runs": {}, "images": IMAGES, "sweep": SWEEP.split()}
    for name, options in FIT_OPTIONS.items():
        recipe, *overrides = options.split()
        arguments = ["fit", recipe, *COMMON.split(), *overrides]
        main([*arguments, f"--run_dir=runs/{name}"])
        main(["test", f"--run_dir=runs/{name}"])
        if name in INTERRUPTED:
            record_interrupted_run(arguments, f"interrupted/{name}")
        load_options = LOAD_OPTIONS.get(name, {})
        expected["runs"][name] = {
            "arguments": arguments,
            "load_options": load_options,
            "predictions": record_predictions(f"runs/{name}", load_options),
        }
    record_default_directory(expected)
    os.environ["WANDB_MODE"] = "disabled"
    main(["analyze", "crops", "--run_dir=runs/probe"])
    expected["crops"] = record_predictions("runs/probe/analyses/crops.ckpt", {})
    main([*SWEEP.split(), "--count=2"])
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def record_default_directory(expected):
    """The default directory's name is a digest of the options."""
    from heatbox_cli.assembly import Assembly
    from heatbox_cli.recipes import find_configs
    from heatbox_cli.run_folder import RunFolder

    arguments = expected["runs"]["cam"]["arguments"]
    config = Assembly("fit", find_configs(arguments[1:])[0]).resolved
    expected["default_directory"] = str(RunFolder.default("cam-scenes", config, None).path)
    record_interrupted_run(arguments, expected["default_directory"])


def select_member(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if member.name.endswith((".lock", ".log")) else member


if __name__ == "__main__":
    checkout, archive_path = (Path(argument).resolve() for argument in sys.argv[1:])
    shutil.rmtree(WORKING_DIRECTORY, ignore_errors=True)
    (WORKING_DIRECTORY / "files").mkdir(parents=True)
    os.chdir(WORKING_DIRECTORY / "files")
    os.environ |= {"HEATBOX_CACHE": str(WORKING_DIRECTORY / "cache"), "PYTHONPATH": str(checkout)}
    sys.path.insert(0, str(checkout))
    record_release()
    with tarfile.open(archive_path, "w:xz", preset=9) as archive:
        archive.add(".", filter=select_member)
