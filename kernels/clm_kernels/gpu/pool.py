"""The layout of the KV pool, and the kernels that move KV into, out of and within it.

The pool is [layers, 2 (key, value), pages, kv_heads, PAGE_TOKENS, head_dim]: what one thread
block of attention reads from a page is contiguous. A plane is one layer's keys, or its values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from clm_kernels.batch import PAGE_TOKENS
from clm_kernels.decoder import DecoderSpec

PAGE = tl.constexpr(PAGE_TOKENS)
_ROWS = 32


def empty_pool(spec: DecoderSpec, pages: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    shape = (spec.layers, 2, pages, spec.kv_heads, PAGE_TOKENS, spec.head_dim)
    return torch.empty(shape, dtype=dtype, device=device)


@triton.jit
def pool_row(page: tl.tensor, head: tl.tensor, at: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    """The index of one head's vector. A pool can hold more than 2**31 elements."""
    return (page.to(tl.int64) * KV_HEADS + head) * PAGE + at


@triton.jit(do_not_specialize=["count", "pages"])
def _move_kv(
    pool: tl.tensor,
    flat: tl.tensor,
    slots: tl.tensor,
    rotation: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    INTO_POOL: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    plane = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    half = tl.arange(0, DIM // 2)[None, :]
    valid = rows < count * KV_HEADS
    slot = tl.load(slots + rows // KV_HEADS, mask=valid, other=0)
    paged_rows = pool_row(plane * pages + slot // PAGE, rows % KV_HEADS, slot % PAGE, KV_HEADS)
    in_pool = pool + paged_rows[:, None] * DIM + half
    in_flat = flat + (plane * count * KV_HEADS + rows)[:, None] * DIM + half
    if INTO_POOL:
        source = in_flat
        target = in_pool
    else:
        source = in_pool
        target = in_flat
    first = tl.load(source, mask=valid[:, None], other=0.0)
    second = tl.load(source + DIM // 2, mask=valid[:, None], other=0.0)
    if ROTATE:
        cos = tl.load(rotation + half)
        sin = tl.load(rotation + DIM // 2 + half)
        x = first.to(tl.float32)
        y = second.to(tl.float32)
        first = tl.where(plane % 2 == 0, (x * cos - y * sin).to(first.dtype), first)
        second = tl.where(plane % 2 == 0, (y * cos + x * sin).to(second.dtype), second)
    tl.store(target, first, mask=valid[:, None])
    tl.store(target + DIM // 2, second, mask=valid[:, None])


@triton.jit(do_not_specialize=["source", "target", "pages"])
def _copy_page(
    pool: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    pages: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    first_page = tl.program_id(1).to(tl.int64) * pages
    head = pool + tl.program_id(0) * (PAGE * DIM) + tl.arange(0, PAGE * DIM)
    stored = tl.load(head + (first_page + source) * (KV_HEADS * PAGE * DIM))
    tl.store(head + (first_page + target) * (KV_HEADS * PAGE * DIM), stored)


def gather_kv(pool: Tensor, slots: Tensor, flat: Tensor) -> None:
    """Fill a contiguous [layers, 2, slots, kv_heads, head_dim] from the pool."""
    _move(pool, flat, slots, None, into_pool=False)


def scatter_kv(pool: Tensor, slots: Tensor, flat: Tensor, rotation: Tensor | None = None) -> None:
    """The reverse of `gather_kv`. Keys are turned by `rotation`: float32 cosines, then sines."""
    _move(pool, flat, slots, rotation, into_pool=True)


def copy_page(pool: Tensor, source: int, target: int) -> None:
    layers, _, pages, kv_heads, _, dim = pool.shape
    _copy_page[kv_heads, 2 * layers](pool, source, target, pages, kv_heads, dim)


def _move(
    pool: Tensor, flat: Tensor, slots: Tensor, rotation: Tensor | None, into_pool: bool
) -> None:
    layers, _, pages, kv_heads, _, dim = pool.shape
    count, rotate = len(slots), rotation is not None
    _move_kv[triton.cdiv(count * kv_heads, _ROWS), 2 * layers](
        pool, flat, slots, rotation, count, pages, kv_heads, dim, _ROWS, into_pool, rotate
    )
