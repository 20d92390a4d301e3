"""Compiles every Triton kernel for NVIDIA cards without one, and reports what each needs.

    python tests/kernels/triton_compile.py [80] [89] [90]

The kernels are reached through their own launchers, so they are specialised as they are in service.
"""

import os

os.environ["TRITON_INTERPRET"] = "0"

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from clm_kernels.gpu import pool, rope, rowwise
from clm_kernels.gpu.cases import AttentionCase, Noise
from clm_kernels.gpu.tiling import Card, choose_tiling
from clm_kernels.synthetic import tiny_spec

CARDS = {80: Card(108, hopper=False), 89: Card(128, hopper=False), 90: Card(132, hopper=True)}
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
LLAMA = tiny_spec(128, heads=32, kv_heads=8, hidden_size=4096, intermediate_size=14336)
SMOL = tiny_spec(64, heads=15, kv_heads=5, hidden_size=960, intermediate_size=2560)
CPU = torch.device("cpu")


def launch_attention(spec, dtype, card):
    case = AttentionCase.of(spec, Noise(dtype, CPU), [(600, 1, 0), (0, 50, 0)])
    case.run(choose_tiling(spec, dtype, card))


def launch_the_rest(spec, dtype):
    noise, indices = Noise(dtype, CPU), torch.zeros(4, dtype=torch.int32)
    hidden, kv_pool = noise(4, spec.hidden_size), pool.empty_pool(spec, 3, dtype, CPU)
    for update in None, hidden:
        rowwise.add_rms_norm(hidden, update, hidden[0], spec.norm_eps)
    rowwise.swiglu(noise(4, 2 * spec.intermediate_size))
    for norm in None, noise(spec.head_dim):
        table = spec.rope_table()
        rope.rope_and_store(spec, hidden, kv_pool[0], indices, indices, table, norm, norm)
    pool.gather_kv(kv_pool, indices, hidden)
    for rotation in None, torch.zeros(spec.head_dim):
        pool.scatter_kv(kv_pool, indices, hidden, rotation)
    pool.copy_page(kv_pool, 0, 1)


def compiled_for(capability, launch, *arguments):
    """The kernels that `launch` would run."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )
    kernels = []

    def compile_only(function, grid):
        return lambda *args, **options: kernels.append(function.warmup(*args, grid=grid, **options))

    triton.JITFunction.__getitem__ = compile_only
    launch(*arguments)
    return kernels


def registers_and_spills(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()


def report(capability):
    card, limit = CARDS[capability], SHARED_MEMORY[capability]
    jobs = [
        (launch_attention, LLAMA, torch.bfloat16, card),
        (launch_attention, SMOL, torch.float16, card),
        (launch_the_rest, LLAMA, torch.bfloat16),
    ]
    if capability == 89:  # The card with the least shared memory, for the dtype that needs most.
        jobs.append((launch_attention, LLAMA, torch.float32, card))
    for launch, spec, dtype, *rest in jobs:
        for kernel in compiled_for(capability, launch, spec, dtype, *rest):
            used = kernel.metadata
            needs = used.num_warps, *registers_and_spills(kernel), used.shared, limit
            show(f"sm_{capability}", kernel.name, str(dtype)[6:], spec.head_dim, *needs)


def show(target, name, *columns):
    print(f"{target:7}{name:16}", *(f"{column:>9}" for column in columns), flush=True)


if __name__ == "__main__":
    show("target", "kernel", "dtype", "head", "warps", "registers", "spilled", "shared", "limit")
    for argument in sys.argv[1:] or CARDS:
        report(int(argument))
