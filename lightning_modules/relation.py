"""Few-shot classification."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from heatbox.data.class_splits import validate_novel_classes
from heatbox.errors import HeatboxError
from heatbox.interfaces import EpisodeData, ImageData
from heatbox.metrics.episodes import compute_episode_scores
from heatbox.metrics.evaluator import EvaluationResult
from heatbox.networks import RelationNetwork
from heatbox.networks.relation import CONV4, InputMode
from heatbox.records import Batch, Classes, Comparison, Episode, Split
from heatbox.utils.distributed import all_gather_objects
from lightning_modules.metric_learner import MetricLearner

_MAX_VISUALIZED_EPISODES = 100  # enough to fill a grid of misclassifications


class Relation(MetricLearner):
    """Trains a comparison on episodes, to classify novel classes from a few support images.

    Args:
        backbone: "conv4", the paper's four blocks, or a timm name.
        pretrained: Start a timm backbone from its published weights.
        weights: A local file of the backbone's weights, instead of the published ones.
        frozen: Freeze a timm backbone, so that its features can be cached.
        image_size: The side length that images are resized to.
        look: The input mode. "ink" crops handwritten characters to their strokes and normalizes
            their contrast. "grey" makes conv4 single-channel, without cropping.
        widths: The channels of conv4's blocks.
        pool: Compare a timm backbone's pooled features, or a ViT's class token, not its map.
        poses: Test-time augmentation: average the scores over this many of the 8 rotations and
            reflections. It suits models trained on rotated characters.
        relation_width: The channels of the relation module's blocks.
        hidden: The width of its first linear layer.
        transductive: Also score by the paper's protocol, where batch norm takes its statistics
            from each episode. Those results are named transductive_accuracy_*.
    """

    data: EpisodeData

    def __init__(
        self,
        backbone: str = CONV4,
        pretrained: bool = True,
        weights: str | None = None,
        frozen: bool = False,
        image_size: int = 84,
        look: InputMode = "colour",
        widths: tuple[int, int, int, int] = (64, 64, 64, 64),
        pool: bool = False,
        poses: int = 1,
        relation_width: int = 64,
        hidden: int = 8,
        transductive: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.save_hyperparameters(logger=False)
        self._gathers_images = transductive and not frozen

    @property
    def trains(self) -> bool:
        return self.hparams["metric"] == "relation" or not self.hparams["frozen"]

    def check(self, data: ImageData) -> None:
        if not isinstance(data, EpisodeData):
            raise HeatboxError(
                "Relation learns from episodes: data must be datamodules.Omniglot, Glyphs, "
                f"CUBEpisodes, MiniImageNet or FolderEpisodes, got {type(data).__name__}"
            )

    def get_network_classes(self) -> Classes:
        return self.data.get_train_classes() if self.trains else Classes((), ())

    def setup(self, stage: str) -> None:
        super().setup(stage)
        classes, class_split = self.data.source_classes, self.data.class_split
        split: Split = "test" if stage == "test" else "val"
        validate_novel_classes(classes, class_split, split, self.network.classes.ids, "trained")
        is_trainable = (norm.weight.requires_grad for norm in _list_batch_norms(self.network))
        if self.hparams["transductive"] and not any(is_trainable):
            raise HeatboxError("transductive=true needs a trainable batch norm layer, got none")

    def build_network(self, classes: Classes, pretrained: bool) -> RelationNetwork:
        return RelationNetwork(classes, **self.get_network_settings(RelationNetwork, pretrained))

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        spec = self.data.train_spec
        labels = torch.arange(spec.ways, device=self.device).repeat(spec.queries)
        prototypes, queries = spec.split_episode(self.get_features(batch))
        return self.compute_loss_terms(prototypes, queries, labels)

    def compute_outputs(self, batch: Batch) -> Tensor:
        if self._gathers_images:
            assert batch.images is not None
            return batch.images
        return self.get_features(batch)

    def score_split(self, outputs: Tensor) -> EvaluationResult:
        embeddings = outputs
        if self._gathers_images:
            chunks = (chunk.to(self.device) for chunk in outputs.split(self.data.batch_size))
            embeddings = torch.cat([self.network.encode(chunk).cpu() for chunk in chunks])
        metrics: dict[str, float] = {}
        losses, settings = [], []
        for name, episodes in self.data.sample_episodes(self.split).items():
            logits = self._compute_logits(self.network, episodes, embeddings, nn.Identity())
            metrics |= compute_episode_scores(f"accuracy_{name}", episodes, logits)
            labels = [torch.from_numpy(episode.answers) for episode in episodes]
            episode_losses = map(self.compute_objective, logits, labels, strict=True)
            losses.append(fmean(map(float, episode_losses)))
            settings.append((metrics[f"accuracy_{name}"], episodes, logits))
            if self.hparams["transductive"]:
                logits = self._compute_transductive_logits(episodes, outputs)
                metrics |= compute_episode_scores(f"transductive_accuracy_{name}", episodes, logits)
        metrics["accuracy"] = fmean(
            metrics[f"accuracy_{spec.name}"] for spec in self.data.evaluation_specs
        )
        _, episodes, logits = min(settings, key=lambda setting: setting[0])  # visualize the hardest
        pairs = zip(episodes[:_MAX_VISUALIZED_EPISODES], logits, strict=False)
        comparisons = [self._build_comparison(*pair) for pair in pairs]
        return EvaluationResult(metrics, fmean(losses), comparisons=comparisons)

    def _build_comparison(self, episode: Episode, logits: Tensor) -> Comparison:
        support = episode.support[0].tolist()
        names = [self.data.samples[self.split][index].id for index in support]
        scores = self.network.build_prediction(logits).compute_scores()
        return Comparison(
            names, support, episode.queries.tolist(), episode.answers.tolist(), scores
        )

    def _compute_transductive_logits(
        self, episodes: Sequence[Episode], outputs: Tensor
    ) -> list[Tensor]:
        network = deepcopy(self.network)  # the original's running statistics must not change
        pair_norm = dict(network.named_modules()).get("relation.first_norm")  # never synchronized
        for layer in _list_batch_norms(network):
            if isinstance(layer, nn.SyncBatchNorm) and layer is not pair_norm:
                # In training mode it would mix the ranks' episodes. With no running statistics it
                # uses the local batch's in evaluation mode.
                layer.running_mean = layer.running_var = None
            else:
                layer.train()
        embed = network.encode if self._gathers_images else nn.Identity()
        return self._compute_logits(network, episodes, outputs, embed)

    def _compute_logits(
        self,
        network: RelationNetwork,
        episodes: Sequence[Episode],
        inputs: Tensor,
        embed: Callable[[Tensor], Tensor],
    ) -> list[Tensor]:
        """Shard `episodes` across ranks, and return all their (queries, ways) logits in order."""
        rows = []
        for index in range(self.global_rank, len(episodes), self.trainer.world_size):
            support, queries, _ = episodes[index]
            support_embeddings = embed(inputs[support.ravel()].to(self.device))
            prototypes = support_embeddings.unflatten(0, support.shape).mean(0)
            logits = network.compare(prototypes, embed(inputs[queries].to(self.device)))
            rows.append((index, logits.cpu()))
        return [logits for _, logits in sorted(all_gather_objects(rows), key=lambda row: row[0])]


def _list_batch_norms(network: nn.Module) -> list[nn.BatchNorm2d | nn.SyncBatchNorm]:
    return [m for m in network.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]
