"""Whether the text before a phrase is like the text that its KV was stored under."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

CONTEXT_TOKENS = 50
_CENTRE_SAMPLE = 1024


class Verifier:
    """Compares the mean of the model's own token embeddings.

    A sentence encoder would take longer than the passes that a splice saves. Each embedding is
    centred and scaled to unit length, or all texts would look alike.
    """

    def __init__(self, embedding: Tensor) -> None:
        self._embedding = embedding
        self._centre: Tensor | None = None

    def encode(self, tokens: Sequence[int], end: int) -> Tensor:
        """A unit vector for the tokens just before `end`."""
        if self._centre is None:
            stride = max(len(self._embedding) // _CENTRE_SAMPLE, 1)
            self._centre = self._embedding[::stride].float().mean(0)
        rows = self._embedding[list(tokens[max(end - CONTEXT_TOKENS, 0) : end])].float()
        return functional.normalize(functional.normalize(rows - self._centre).sum(0), dim=0)

    @staticmethod
    def confidence(one: Tensor, other: Tensor) -> float:
        return round(float(one @ other), 5)
