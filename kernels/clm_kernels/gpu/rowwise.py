"""The kernels between a layer's matrix products. They round where the reference rounds."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def normalized(
    values: tl.tensor, mean_square: tl.tensor, weight: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """The last half of RMSNorm, from float32 rows to the weight's dtype."""
    scaled = (values * tl.rsqrt(mean_square + eps)[:, None]).to(weight.dtype)
    return (scaled.to(tl.float32) * weight.to(tl.float32)).to(weight.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _add_rms_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at = rows * SIZE + columns
    valid = (rows < tokens) & (columns < SIZE)
    scale = tl.load(weight + columns, mask=columns < SIZE, other=0.0)
    stream = tl.load(hidden + at, mask=valid, other=0.0)
    if ADD:
        added = tl.load(update + at, mask=valid, other=0.0)
        stream = (stream.to(tl.float32) + added.to(tl.float32)).to(stream.dtype)
        tl.store(hidden + at, stream, mask=valid)
    values = stream.to(tl.float32)
    mean_square = tl.sum(values * values, axis=1) / SIZE
    tl.store(output + at, normalized(values, mean_square, scale, eps), mask=valid)


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    gate_up: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    valid = (rows < tokens) & (columns < SIZE)
    gates = gate_up + rows * (2 * SIZE) + columns
    gate = tl.load(gates, mask=valid, other=0.0).to(tl.float32)
    up = tl.load(gates + SIZE, mask=valid, other=0.0)
    activated = (gate / (1 + tl.exp(-gate))).to(up.dtype)
    product = activated.to(tl.float32) * up.to(tl.float32)
    tl.store(output + rows * SIZE + columns, product.to(up.dtype), mask=valid)


def add_rms_norm(hidden: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    """Add `update` to `hidden` in place, and return the normalised sum."""
    tokens, size = hidden.shape
    columns = triton.next_power_of_2(size)
    rows = max(1, 2048 // columns)
    output = torch.empty_like(hidden)
    add = update is not None
    _add_rms_norm[(triton.cdiv(tokens, rows),)](
        hidden, update, weight, output, tokens, eps, size, rows, columns, add, num_warps=8
    )
    return output


def swiglu(gate_up: Tensor) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    columns = min(2048, triton.next_power_of_2(size))
    rows = 2048 // columns
    output = gate_up.new_empty(tokens, size)
    grid = triton.cdiv(tokens, rows), triton.cdiv(size, columns)
    _swiglu[grid](gate_up, output, tokens, size, rows, columns, num_warps=8)
    return output
