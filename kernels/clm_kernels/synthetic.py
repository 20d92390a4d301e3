"""Random decoders, for checking and timing a backend without a download."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from clm_kernels.decoder import DecoderSpec, LayerWeights


def tiny_spec(head_dim: int = 64, **changes: Any) -> DecoderSpec:
    spec = DecoderSpec(
        layers=2,
        hidden_size=96,
        intermediate_size=160,
        heads=6,
        kv_heads=2,
        head_dim=head_dim,
        vocab_size=200,
        norm_eps=1e-5,
        max_positions=1024,
        rope_frequencies=tuple(10_000 ** (-i / head_dim) for i in range(0, head_dim, 2)),
    )
    return replace(spec, **changes)


@dataclass
class RandomWeights:
    """The same tensors at every call, with values that each supported dtype holds exactly."""

    spec: DecoderSpec
    dtype: torch.dtype = torch.float32
    qkv_bias: bool = False
    head_norms: bool = False
    tied: bool = False

    def embedding(self) -> Tensor:
        return self._matrix(_generator(0), self.spec.vocab_size, self.spec.hidden_size)

    def head(self) -> Tensor | None:
        if self.tied:
            return None
        return self._matrix(_generator(1), self.spec.vocab_size, self.spec.hidden_size)

    def final_norm(self) -> Tensor:
        return self._vector(_generator(2), self.spec.hidden_size)

    def layer(self, index: int) -> LayerWeights:
        spec, generator = self.spec, _generator(3 + index)
        qkv_size = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        return LayerWeights(
            attention_norm=self._vector(generator, spec.hidden_size),
            qkv=self._matrix(generator, qkv_size, spec.hidden_size),
            output=self._matrix(generator, spec.hidden_size, spec.heads * spec.head_dim),
            mlp_norm=self._vector(generator, spec.hidden_size),
            gate_up=self._matrix(generator, 2 * spec.intermediate_size, spec.hidden_size),
            down=self._matrix(generator, spec.hidden_size, spec.intermediate_size),
            qkv_bias=self._vector(generator, qkv_size) - 1 if self.qkv_bias else None,
            query_norm=self._vector(generator, spec.head_dim) if self.head_norms else None,
            key_norm=self._vector(generator, spec.head_dim) if self.head_norms else None,
        )

    def _matrix(self, generator: torch.Generator, outputs: int, inputs: int) -> Tensor:
        values: Tensor = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        return values.half().bfloat16().to(self.dtype)

    def _vector(self, generator: torch.Generator, size: int) -> Tensor:
        return (1 + torch.randn(size, generator=generator) / 8).bfloat16().to(self.dtype)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
