"""The decoder in plain PyTorch: the oracle for the tuned backends, and their fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from clm_kernels.backend import Backend
from clm_kernels.batch import PAGE_TOKENS, Batch, Span, kv_slots, pages_for
from clm_kernels.decoder import DecoderSpec, LayerWeights, Weights
from clm_kernels.rotary import rotate, shift_keys


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = functional.rms_norm(hidden.float(), weight.shape, eps=eps)
    return normed.to(hidden.dtype) * weight


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def paged_attention(queries: Tensor, layer_pool: Tensor, spans: Sequence[Span]) -> Tensor:
    """Causal attention of [tokens, heads, head_dim] over [2, pages, PAGE_TOKENS, kv_heads, dim]."""
    outputs = []
    for span, query in zip(spans, queries.split([len(s.tokens) for s in spans]), strict=True):
        pages = list(span.pages[: pages_for(span.end)])
        keys, values = layer_pool[:, pages].flatten(1, 2)[:, None, : span.end].transpose(2, 3)
        positions = torch.arange(span.end, device=queries.device)
        visible = positions <= positions[span.start :, None]
        attended = functional.scaled_dot_product_attention(
            query.transpose(0, 1)[None], keys, values, attn_mask=visible, enable_gqa=True
        )
        outputs.append(attended[0].transpose(0, 1))
    return torch.cat(outputs)


def layer_to(layer: LayerWeights, device: torch.device) -> LayerWeights:
    return LayerWeights(**{name: t.to(device) for name, t in vars(layer).items() if t is not None})


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, spec: DecoderSpec, weights: Weights, device: torch.device) -> None:
        super().__init__(spec, weights.dtype, device)
        self._embedding = weights.embedding().to(device)
        self._layers = [layer_to(weights.layer(index), device) for index in range(spec.layers)]
        self._final_norm = weights.final_norm().to(device)
        head = weights.head()
        self._head = self._embedding if head is None else head.to(device)
        self._rope = spec.rope_table().to(device)
        self.allocate_pool(0)

    def allocate_pool(self, pages: int) -> None:
        spec = self.spec
        shape = (spec.layers, 2, pages, PAGE_TOKENS, spec.kv_heads, spec.head_dim)
        self._pool = torch.empty(shape, dtype=self.dtype, device=self.device)

    def forward(self, batch: Batch) -> Tensor:
        for source, target in batch.page_copies:
            self._pool[:, :, target] = self._pool[:, :, source]
        if not batch.spans:
            return torch.empty(0, self.spec.vocab_size, device=self.device)
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        logit_rows: list[int] = []
        for span in batch.spans:
            tokens += span.tokens
            positions += range(span.start, span.end)
            slots += kv_slots(span.pages, span.start, span.end)
            logit_rows += range(len(tokens) - span.logit_rows, len(tokens))

        spec = self.spec
        cos, sin = self._rope[positions][:, :, None].unbind(1)
        slot_index = torch.tensor(slots, device=self.device)
        hidden = self._embedding[tokens]
        for layer, layer_pool in zip(self._layers, self._pool, strict=True):
            queries, keys, values = self._project(layer, hidden)
            layer_pool.flatten(1, 2)[:, slot_index] = torch.stack([rotate(keys, cos, sin), values])
            attended = paged_attention(rotate(queries, cos, sin), layer_pool, batch.spans)
            hidden = hidden + functional.linear(attended.flatten(1), layer.output)
            normed = rms_norm(hidden, layer.mlp_norm, spec.norm_eps)
            activated = swiglu(functional.linear(normed, layer.gate_up))
            hidden = hidden + functional.linear(activated, layer.down)
        normed = rms_norm(hidden[logit_rows], self._final_norm, spec.norm_eps)
        return functional.linear(normed, self._head).float()

    def gather(self, slots: Sequence[int]) -> Tensor:
        return self._pool.flatten(2, 3)[:, :, list(slots)].cpu()

    def scatter(self, slots: Sequence[int], kv: Tensor, shift: int = 0) -> None:
        shifted = shift_keys(self.spec, kv.to(self.device), shift)
        self._pool.flatten(2, 3)[:, :, list(slots)] = shifted

    def _project(self, layer: LayerWeights, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        spec = self.spec
        normed = rms_norm(hidden, layer.attention_norm, spec.norm_eps)
        qkv = functional.linear(normed, layer.qkv, layer.qkv_bias).unflatten(1, (-1, spec.head_dim))
        queries, keys, values = qkv.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if layer.query_norm is not None and layer.key_norm is not None:
            queries = rms_norm(queries, layer.query_norm, spec.norm_eps)
            keys = rms_norm(keys, layer.key_norm, spec.norm_eps)
        return queries, keys, values
