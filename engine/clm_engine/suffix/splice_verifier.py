"""Whether the text before a phrase is like the text that its KV was stored under."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

CONTEXT_TOKENS = 50
_DIMENSIONS = 512
_SAMPLE_TOKENS = 4096


class Verifier:
    """Compares the mean of the model's own token embeddings.

    A sentence encoder would take longer than the passes that a splice saves. Embeddings are
    whitened and each token counts once: otherwise any two chats have a cosine above 0.95.
    """

    def __init__(self, embedding: Tensor) -> None:
        self._embedding = embedding[:, :_DIMENSIONS]

    def encode(self, tokens: Sequence[int], end: int) -> Tensor:
        """A unit vector for the tokens just before `end`."""
        centre, whitening = self._transform
        rows = self._embedding[sorted(set(tokens[max(end - CONTEXT_TOKENS, 0) : end]))].float()
        return functional.normalize(functional.normalize((rows - centre) @ whitening).sum(0), dim=0)

    @staticmethod
    def confidence(one: Tensor, other: Tensor) -> float:
        return round(float(one @ other), 5)

    @cached_property
    def _transform(self) -> tuple[Tensor, Tensor]:
        sample = self._embedding[:: max(len(self._embedding) // _SAMPLE_TOKENS, 1)].float()
        variances, axes = torch.linalg.eigh(torch.cov(sample.T))
        return sample.mean(0), axes / (variances.clamp(min=0) + 1e-4 * variances.mean()).sqrt()
