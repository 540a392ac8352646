"""A 20-way training episode of the paper's network, against concatenated pairs in fp32."""

from argparse import ArgumentParser
from copy import deepcopy
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks.common import describe_hardware, measure_seconds, print_speedup
from heatbox.data.loading.batch_dataset import BatchDataset
from heatbox.data.loading.episode_samplers import EpisodeSampler, EpisodeSpec, group_by_class
from heatbox.data.loading.glyph_dataset import GlyphDataset
from heatbox.data.loading.samplers import BatchRequest
from heatbox.data.synthetic.glyphs import draw_glyph
from heatbox.networks import RelationNetwork
from heatbox.optim.factory import create_optimizer
from heatbox.records import Classes, Sample
from heatbox.utils import process
from heatbox.utils.device import autocast, select_device

CHARACTER_COUNT, IMAGES_PER_CHARACTER, IMAGE_SIZE = 100, 20, 28


def write_characters(directory: Path) -> list[Sample]:
    """Write synthetic characters with Omniglot's resolution and bit depth."""
    samples = []
    for character in range(CHARACTER_COUNT):
        for writer in range(IMAGES_PER_CHARACTER):
            path = directory / f"{character}_{writer}.png"
            draw_glyph(character, writer).resize((105, 105)).save(path)
            samples.append(Sample(path.name, str(path), (8 * character,)))
    return samples


def create_baseline_step(
    network: RelationNetwork, samples: list[Sample], sampler: EpisodeSampler, preloaded: bool
):
    """Concatenate every pair, in the default memory format, as the authors' code does."""
    network = deepcopy(network).to(memory_format=torch.contiguous_format)
    relation, device, seeds = network.relation, select_device(), count()
    ways, shots, queries = sampler.spec.ways, sampler.spec.shots, sampler.spec.queries

    def create_block(*layers: nn.Module, pool: bool = True) -> nn.Module:
        return nn.Sequential(*layers, nn.ReLU(), nn.MaxPool2d(2) if pool else nn.Identity())

    embed = nn.Sequential(
        *(create_block(*b, pool=n < 2) for n, b in enumerate(network.blocks.blocks))
    )
    compare = nn.Sequential(
        create_block(relation.first, relation.first_norm),
        create_block(relation.second, relation.second_norm),
        nn.Flatten(),
        relation.head,
    )
    optimizer = torch.optim.AdamW(network.parameters())

    def load_image(index: int) -> np.ndarray:
        image = Image.open(samples[index].path).convert("L")
        resized = image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.LANCZOS)
        return 1 - np.asarray(resized, np.float32) / 255

    get_image = (
        [load_image(p) for p in range(len(samples))].__getitem__ if preloaded else load_image
    )

    def run_step() -> None:
        episode = sampler(next(seeds))
        maps = embed(
            torch.from_numpy(np.stack([*map(get_image, episode.indices)]))[:, None].to(device)
        )
        prototypes = maps[: ways * shots].unflatten(0, (shots, ways)).sum(0)
        pairs = (
            prototypes.repeat(ways * queries, 1, 1, 1),
            maps[ways * shots :].repeat_interleave(ways, 0),
        )
        logits = compare(torch.cat(pairs, 1)).view(-1, ways)
        optimizer.zero_grad()
        cross_entropy(logits, torch.from_numpy(episode.answers).to(device)).backward()
        optimizer.step()

    return run_step


def create_heatbox_step(network: RelationNetwork, samples: list[Sample], sampler: EpisodeSampler):
    image_dataset = BatchDataset(samples, network.classes, network.preprocessing)
    glyph_dataset = GlyphDataset(samples, image_dataset, 0, 0)
    device, seeds = select_device(), count()
    optimizer = create_optimizer(network, "adamw", 1e-3, None, 0.01)

    def run_step() -> None:
        episode = sampler(next(seeds))
        images = glyph_dataset[BatchRequest(episode.indices)].to(device).images
        with autocast(device):
            maps = network.encode(images, for_training=True)
            logits = network.compare(*sampler.spec.split_episode(maps))
        optimizer.zero_grad()
        cross_entropy(logits, torch.from_numpy(episode.answers).to(device)).backward()
        optimizer.step()

    return run_step


def measure_median_seconds(run_step, step_count: int) -> float:
    run_step()
    return median(measure_seconds(run_step) for _ in range(step_count))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=10)
    parser.add_argument("--shots", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    print(describe_hardware())
    network = RelationNetwork(Classes((), ()), look="grey").to(select_device())
    with TemporaryDirectory() as directory:
        samples = write_characters(Path(directory))
        spec = EpisodeSpec(20, options.shots, options.queries)
        sampler = EpisodeSampler(list(group_by_class(samples).values()), spec)
        # These baselines run first, with the default allocator.
        baselines = {
            name: measure_median_seconds(
                create_baseline_step(network, samples, sampler, preloaded), options.steps
            )
            for name, preloaded in (("reading its files", False), ("from memory", True))
        }
        process.configure_allocator()
        tuned_step = create_baseline_step(network, samples, sampler, preloaded=True)
        baselines["from memory, with heatbox's allocator setting"] = measure_median_seconds(
            tuned_step, options.steps
        )
        heatbox_seconds = measure_median_seconds(
            create_heatbox_step(network, samples, sampler), options.steps
        )
    for name, baseline_seconds in baselines.items():
        print_speedup(
            f"100 {spec.name} episodes",
            f"plain fp32 {name}",
            100 * baseline_seconds,
            100 * heatbox_seconds,
        )


if __name__ == "__main__":
    main()
