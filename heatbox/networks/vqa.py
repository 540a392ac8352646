"""Visual question answering by a bag of words and a pooled image (Zhou et al. 2015)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from heatbox.errors import HeatboxError
from heatbox.networks.base import Network
from heatbox.networks.cam import CamNetwork
from heatbox.records import Batch, Classes, Prediction
from heatbox.utils.text import tokenize

_MASKED_LOGIT = -1e4


class VQANetwork(Network):
    """An answer's logit is the sum of a question term and an image term, which has a map.

    The last class represents all answers that are too rare to learn, and is never predicted.
    """

    def __init__(
        self,
        classes: Classes,
        backbone: str,
        *,
        words: Sequence[str],
        pretrained: bool | str = True,
        image_size: int = 224,
        output_stride: int | None = None,
        cut: int = 0,
        positive_weights: bool = False,
    ) -> None:
        super().__init__(classes)
        self.keep_settings(locals())
        image_settings: Any = {
            name: value for name, value in self.settings.items() if name != "words"
        }
        self.image_classifier = CamNetwork(classes, **image_settings | {"pretrained": pretrained})
        self.preprocessing = self.image_classifier.preprocessing
        self._word_indices = {word: index for index, word in enumerate(words)}
        self.word_embedding = nn.EmbeddingBag(len(words), len(classes), mode="sum")
        nn.init.zeros_(self.word_embedding.weight)
        self._question: str | None = None

    def set_question(self, question: str | None) -> None:
        """Set the question that `predict` answers for every image."""
        if question is None:
            raise HeatboxError("a VQA model needs --question")
        if not self._get_word_indices(question):
            raise HeatboxError(f"the model knows none of the words of {question!r}")
        self._question = question

    def encode(self, images: Tensor, for_training: bool = False) -> Tensor:
        return self.image_classifier.encode(images, for_training)

    def encoder_key(self, for_training: bool) -> object | None:
        return self.image_classifier.encoder_key(for_training)

    def logits(self, features: Tensor, questions: Sequence[str]) -> Tensor:
        """Return (B, answers) logits from `encode(images, for_training=True)`."""
        return self.image_classifier.logits(features) + self._compute_word_logits(questions)

    def predict_answers(self, features: Tensor, questions: Sequence[str]) -> Prediction:
        linear, feature_map = self.image_classifier.classifier, features.float()
        weight = linear.weight.clamp(min=0) if self.settings["positive_weights"] else linear.weight

        @torch.no_grad()
        def compute_maps(image_indices: Tensor, class_indices: Tensor) -> Tensor:
            with torch.autocast(feature_map.device.type, enabled=False):
                maps = weight[class_indices, None] @ feature_map[image_indices].flatten(2)
            return maps.view(-1, *feature_map.shape[2:])

        logits = linear(
            self.image_classifier.pool_features(feature_map)
        ) + self._compute_word_logits(questions)
        return Prediction(logits, compute_maps, self.rule, multilabel=False)

    def predict_batch(self, batch: Batch) -> Prediction:
        features = self.get_features(batch)
        return (
            self.predict_answers(features, batch.questions)
            if batch.questions
            else self.decode(features)
        )

    def decode(self, features: Tensor) -> Prediction:
        if self._question is None:
            raise HeatboxError("a VQA model needs a question: call set_question first")
        return self.predict_answers(features, [self._question] * len(features))

    def _get_word_indices(self, question: str) -> list[int]:
        return sorted(
            {self._word_indices[w] for w in tokenize(question) if w in self._word_indices}
        )

    def _compute_word_logits(self, questions: Sequence[str]) -> Tensor:
        bags = [self._get_word_indices(question) for question in questions]
        device = self.word_embedding.weight.device
        offsets = torch.tensor([0, *map(len, bags[:-1])], device=device).cumsum(0)
        words = torch.tensor([n for bag in bags for n in bag], dtype=torch.long, device=device)
        logits: Tensor = self.word_embedding(words, offsets)
        return logits.index_fill(1, offsets.new_tensor([logits.shape[1] - 1]), _MASKED_LOGIT)
