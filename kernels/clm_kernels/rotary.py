"""Rotary position embedding in plain PyTorch."""

import torch
from torch import Tensor

from clm_kernels.decoder import DecoderSpec


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    return rotated.to(heads.dtype)


def shift_keys(spec: DecoderSpec, kv: Tensor, shift: int) -> Tensor:
    """Gathered KV, moved `shift` positions. The keys already carry YaRN's scale."""
    if not shift:
        return kv
    angles = spec.rope_angles(torch.tensor([shift], device=kv.device))
    return torch.stack([rotate(kv[:, 0], angles.cos(), angles.sin()), kv[:, 1]], dim=1)
