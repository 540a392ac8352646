"""The evaluation loop, and its callbacks, under a plain Lightning Trainer."""

from inspect import signature

import pytest
from pytorch_lightning import Trainer

from callbacks import MapWriter, VisualizationLogger
from datamodules import Scenes, Shapes
from heatbox.checkpoint.serialization import read_checkpoint
from heatbox.errors import HeatboxError
from heatbox.io.checksums import get_checksum_path
from heatbox.records import Prediction
from lightning_modules import CAM, Classifier, Detector
from lightning_modules.detector import DETECTOR_OPTIONS

SAMPLE_COUNT, BATCH_COUNT = 5, 2


def create_model(model_class=CAM):
    return model_class("test_resnet", pretrained=False, image_size=32, cut=1)


def run_test_loop(model, root, *callbacks):
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", default_root_dir=root, callbacks=[*callbacks], **options)
    trainer.test(model, Scenes(8, 4, SAMPLE_COUNT, batch_size=4), verbose=False)
    return trainer


class OverrideWithIndex(CAM):
    def validation_step(self, batch, batch_idx):
        self.steps.append(batch_idx)
        return super().validation_step(batch, batch_idx)


class OverrideWithoutIndex(CAM):
    def validation_step(self, batch):
        self.steps.append(len(self.steps))
        return super().validation_step(batch)


@pytest.mark.parametrize("model_class", [OverrideWithIndex, OverrideWithoutIndex])
def test_validation_step_override_applies_to_test(model_class, tmp_path):
    model = create_model(model_class)
    model.steps = []
    run_test_loop(model, tmp_path)
    assert model.steps == list(range(BATCH_COUNT))
    assert "test/top1_loc" in model.results


def test_maps_are_computed_once_for_metrics_and_callbacks(tmp_path, monkeypatch):
    computed_pairs, get_maps = [], Prediction.get_maps

    def record_maps(prediction, image_indices, class_indices):
        pairs = zip(image_indices.tolist(), class_indices.tolist(), strict=True)
        computed_pairs.append((prediction, list(pairs)))
        return get_maps(prediction, image_indices, class_indices)

    monkeypatch.setattr(Prediction, "get_maps", record_maps)
    run_test_loop(create_model(), tmp_path, MapWriter(), VisualizationLogger(SAMPLE_COUNT, 32))
    keys = [(id(prediction), pair) for prediction, pairs in computed_pairs for pair in pairs]
    assert SAMPLE_COUNT <= len(keys) == len(set(keys))
    assert len(computed_pairs) <= 2 * BATCH_COUNT  # the true classes, and other predicted ones
    assert len([path for path in tmp_path.glob("test/maps/**/*") if path.is_file()]) == SAMPLE_COUNT
    assert (tmp_path / "pictures/test.jpg").exists()


def test_saved_maps_are_replaced_only_if_unmodified_or_from_version_0_4(tmp_path):
    model, output_directory = create_model(), tmp_path / "test"
    for _ in range(2):
        run_test_loop(model, tmp_path, MapWriter())
    extra_file = output_directory / "maps/notes.txt"
    extra_file.touch()
    with pytest.raises(HeatboxError, match="modified"):
        run_test_loop(model, tmp_path, MapWriter())
    extra_file.unlink()
    get_checksum_path(output_directory).unlink()
    (output_directory / ".heatbox").touch()
    run_test_loop(model, tmp_path, MapWriter())
    assert not (output_directory / ".heatbox").exists()


def test_network_is_built_once_and_restored_without_a_trainer(tmp_path):
    model, restored = create_model(), create_model()
    assert model.network is None
    run_test_loop(model, tmp_path)
    network = model.network
    network.classifier.weight.data.fill_(0.5)
    run_test_loop(model, tmp_path).save_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    assert model.network is network
    restored.restore_checkpoint(read_checkpoint(tmp_path / "model.ckpt"))
    assert restored.network.classifier.weight.equal(network.classifier.weight)


def test_classifier_without_maps_reports_classification_metrics(tmp_path):
    class PlainClassifier(Classifier):
        def build_network(self, classes, pretrained):
            return create_model().build_network(classes, pretrained)

        def loss(self, batch):
            raise NotImplementedError

        def predict(self, batch):
            return Prediction(batch.targets.float(), None, self.network.rule, multilabel=False)

    run_test_loop(model := PlainClassifier(), tmp_path, VisualizationLogger())
    assert model.results == {"test/top1": 1, "test/top5": 1}


def test_classifier_rejects_data_without_images():
    with pytest.raises(HeatboxError, match="must be an ImageDataModule, got Shapes"):
        create_model().check(Shapes())


def test_finetuning_stage_receives_every_detector_option():
    assert tuple(signature(Detector.__init__).parameters) == ("self", *DETECTOR_OPTIONS, "kwargs")


def test_incomplete_extension_is_explained(tmp_path, monkeypatch):
    model = create_model()
    monkeypatch.setattr(model, "loss", lambda batch: {"other": batch})
    with pytest.raises(HeatboxError, match="other_weight"):
        model.training_step(None)
    run_test_loop(model, tmp_path)
    del model.network.preprocessing
    with pytest.raises(HeatboxError, match="must set `preprocessing`"):
        run_test_loop(model, tmp_path)
