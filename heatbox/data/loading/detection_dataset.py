"""Batches for a detector: with each image's proposals, and in training its ground truth boxes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import get_worker_info

from heatbox.data.loading.batch_dataset import BatchDataset, load_ground_truth, read_file
from heatbox.data.loading.samplers import BatchRequest
from heatbox.io.cache import TensorCache
from heatbox.io.images import decode_image
from heatbox.maps import scale_boxes
from heatbox.proposals import SelectiveSearch
from heatbox.records import Batch
from heatbox.utils.process import get_cpu_count

_VERSION = 1  # in the cache key: raise it when selective search changes


@dataclass
class DetectionDataset(BatchDataset):
    search: SelectiveSearch = field(default_factory=SelectiveSearch)
    _proposals: TensorCache | None = None

    def cache_proposals(self) -> None:
        key, shape = (_VERSION, self.search, self.get_cache_key()), (self.search.count, 4)
        self._proposals = TensorCache.open(key, self.digests, shape, torch.float32)

    def __getitem__(self, request: BatchRequest) -> Batch:
        batch = super().__getitem__(request)
        if request.indices:
            with ThreadPoolExecutor(1 if get_worker_info() else get_cpu_count()) as pool:
                proposals, objects = zip(
                    *pool.map(self._load_regions, request.indices), strict=True
                )
            batch.proposals = torch.stack(proposals)
            batch.objects = pad_sequence([*objects], True) if self.augmentation else None
        return batch

    def _load_regions(self, index: int) -> tuple[Tensor, Tensor]:
        sample = self.samples[index]
        content, key = read_file(sample)
        size = load_ground_truth(index, sample._replace(mask=None), content).size
        instances = [instance for instance in sample.instances if not instance.crowd]
        objects = np.zeros((max(1, len(instances)), 5), np.float32)
        for row, instance in zip(objects, instances, strict=False):
            row[:] = *scale_boxes(instance.box, size, (1, 1))[0].clip(0, 1), instance.label
        if self._proposals and (cached := self._proposals.read_entry(index, key)) is not None:
            return cached, torch.from_numpy(objects)
        min_size = self.preprocessing.min_decode_size
        image = decode_image(
            sample.path, min_size, content=content, ignore_exif=sample.ignore_exif
        ).image
        proposals = torch.from_numpy(self.search.propose_padded(np.asarray(image)))
        if self._proposals:
            self._proposals.write([index], [key], proposals[None])
        return proposals, torch.from_numpy(objects)
