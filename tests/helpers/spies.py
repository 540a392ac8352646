"""Callbacks that tests add by `class_path`, to observe a run or to inject faults."""

import json
import os
import signal
from pathlib import Path

from pytorch_lightning import Callback
from timm.layers import convert_sync_batchnorm

from heatbox.utils.hashing import compute_fingerprint, get_tensor_bytes


class SampleRecorder(Callback):
    """Writes each rank's training image digests and validation indices to `seen_RANK.json`."""

    def __init__(self):
        self.record = {"train": [], "val": []}

    def on_train_batch_start(self, trainer, module, batch, *_):
        inputs = batch.features if batch.images is None else batch.images
        self.record["train"] += [compute_fingerprint(get_tensor_bytes(image)) for image in inputs]

    def on_validation_start(self, *_):
        self.record["val"] = []

    def on_validation_batch_start(self, trainer, module, batch, *_):
        self.record["val"] += batch.indices

    def on_fit_end(self, trainer, module):
        self.record["weights"] = compute_fingerprint(*map(get_tensor_bytes, module.parameters()))
        path = Path(trainer.default_root_dir) / f"seen_{trainer.global_rank}.json"
        path.write_text(json.dumps(self.record))


class FaultInjector(Callback):
    """Injects the fault in the variable INJECTED_FAULT, whose format is `FAULT HOOK EPOCH RANK`.

    FAULT is a signal name, or `disk` for a full disk.
    """

    def inject_fault(self, trainer, hook):
        fault, *trigger = os.environ.get("INJECTED_FAULT", "none").split()
        if trigger != [hook, str(trainer.current_epoch), str(trainer.global_rank)]:
            return
        if fault != "disk":
            signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
            return os.kill(os.getpid(), signal.Signals[fault])
        import resource

        # The kernel then truncates long writes, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 1:
            self.inject_fault(trainer, "step")

    def on_validation_batch_end(self, trainer, *_):
        self.inject_fault(
            trainer, "validation" if trainer.state.fn == "fit" else "final_validation"
        )

    def on_train_epoch_end(self, trainer, _):
        self.inject_fault(trainer, "between_best_and_last")


class SynchronizedBatchNorm(Callback):
    """Converts batch norms as `sync_batchnorm` does. On a CPU they raise if they synchronize."""

    def on_test_start(self, trainer, module):
        convert_sync_batchnorm(module.network).eval()


class MetricDegrader(Callback):
    """Makes the monitored metric decrease with each epoch."""

    def on_validation_end(self, trainer, module):
        if trainer.state.fn == "fit":
            module.results["val/top1_loc"] = 1 / (1 + trainer.current_epoch)
