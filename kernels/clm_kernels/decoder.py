"""The shape and weights of a Llama-family decoder, as every backend receives them."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class DecoderSpec:
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    max_positions: int
    rope_frequencies: tuple[float, ...]
    """Radians per position for each pair of dimensions (i, i + head_dim / 2)."""
    rope_scale: float = 1.0
    """YaRN's factor on the cosines and sines."""

    def rope_angles(self, positions: Tensor) -> Tensor:
        frequencies = torch.tensor(self.rope_frequencies, device=positions.device)
        return positions.float()[:, None] * frequencies

    def rope_table(self) -> Tensor:
        """[max_positions, 2, head_dim / 2]: the cosines, then the sines."""
        angles = self.rope_angles(torch.arange(self.max_positions))
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.rope_scale

    def kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * dtype.itemsize


@dataclass
class LayerWeights:
    """Matrices are [outputs, inputs]."""

    attention_norm: Tensor
    qkv: Tensor
    """Query, key and value rows, stacked in that order."""
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    """Gate rows, then up rows."""
    down: Tensor
    qkv_bias: Tensor | None = None
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None


class Weights(Protocol):
    """Hands out CPU tensors on demand, so that a backend which repacks them holds one copy."""

    dtype: torch.dtype

    def embedding(self) -> Tensor: ...

    def layer(self, index: int) -> LayerWeights: ...

    def final_norm(self) -> Tensor: ...

    def head(self) -> Tensor | None:
        """The output matrix, or None where it is tied to the embedding."""
