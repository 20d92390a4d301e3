"""Tuned kernels for x86-64, compiled on first use and checked against the reference."""

import logging

import torch

from clm_kernels.backend import Backend, BackendUnavailableError
from clm_kernels.batch import Batch, Span
from clm_kernels.cpu.backend import CpuBackend
from clm_kernels.cpu.build import INSTRUCTION_SETS, InstructionSet
from clm_kernels.cpu.layout import WIDTH
from clm_kernels.decoder import DecoderSpec, Weights
from clm_kernels.reference import ReferenceBackend
from clm_kernels.synthetic import RandomWeights, tiny_spec

logger = logging.getLogger(__name__)

_MAX_HEAD_DIM = 256
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}


def create_backend(spec: DecoderSpec, weights: Weights, kernels: str = "auto") -> Backend:
    """The backend for the fastest instruction set that works here, or for the one named."""
    sizes = (spec.hidden_size, spec.intermediate_size, spec.head_dim)
    if any(size % WIDTH for size in sizes) or spec.head_dim > _MAX_HEAD_DIM:
        raise BackendUnavailableError(
            f"The CPU kernels need hidden, intermediate and head sizes that are multiples of "
            f"{WIDTH}, and heads of up to {_MAX_HEAD_DIM}. This model has {sizes}."
        )
    reason = ""
    for instructions in INSTRUCTION_SETS:
        usable = instructions.runs_here() and weights.dtype in instructions.dtypes
        if not usable or kernels not in ("auto", instructions.name):
            continue
        try:
            _check_against_reference(instructions, weights.dtype)
        except BackendUnavailableError as error:
            reason = str(error)
            logger.warning("Not using the %s kernels. %s", instructions.name, reason)
            continue
        backend = CpuBackend(spec, weights, instructions)
        backend.fallback_reason = reason
        return backend
    wanted = "AVX2 or AVX-512" if kernels == "auto" else kernels
    raise BackendUnavailableError(reason or f"This CPU cannot run {wanted} in {weights.dtype}.")


def _check_against_reference(instructions: InstructionSet, dtype: torch.dtype) -> None:
    spec = tiny_spec()
    tokens = [index * 37 % spec.vocab_size for index in range(305)]
    pages = list(reversed(range(10)))
    steps = [Span(tokens[:299], 0, pages, 13), Span(tokens[299:], 299, pages, 6)]
    results = []
    for backend in (
        CpuBackend(spec, RandomWeights(spec, dtype), instructions),
        ReferenceBackend(spec, RandomWeights(spec), torch.device("cpu")),
    ):
        backend.allocate_pool(len(pages))
        results.append(torch.cat([backend.forward(Batch([span])).clone() for span in steps]))
    error = (results[0] - results[1]).abs().max().item()
    if not error < _TOLERANCES[dtype]:
        raise BackendUnavailableError(
            f"The {instructions.name} kernels differ from the reference by {error:.3g}."
        )
