"""Compiling the C kernels for this CPU and dtype, once for each version of their source."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path

from clm_kernels.backend import BackendUnavailableError

_SOURCES = Path(__file__).parent / "csrc"
# Without contraction, the compiler cannot make two copies of one formula round differently.
_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-DLANES=16")
_AVX512_FEATURES = ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    flags: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)

    def runs_here(self) -> bool:
        capabilities = torch.cpu.get_capabilities()
        return all(capabilities.get(feature) for feature in self.features)


INSTRUCTION_SETS = (
    InstructionSet(
        "avx512-bf16",
        (*_AVX512_FEATURES, "avx512_bf16"),
        (*_AVX512, "-mavx512bf16", "-DDOT_BF16=1"),
        (torch.bfloat16,),
    ),
    InstructionSet("avx512", _AVX512_FEATURES, _AVX512),
    InstructionSet("avx2", ("avx2", "fma3", "f16c"), (*_AVX2, "-DLANES=8")),
)
"""Fastest first."""


def load_library(instructions: InstructionSet, dtype: torch.dtype) -> ctypes.CDLL:
    dtype_name = str(dtype).removeprefix("torch.")
    flags = [*_FLAGS, *instructions.flags, f"-DDTYPE={dtype_name.upper()}"]
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    digest = hashlib.sha256(sources + shlex.join(flags).encode()).hexdigest()[:16]
    library = user_cache_path("clm") / f"{instructions.name}-{dtype_name}-{digest}.so"
    try:
        if not library.exists():
            _compile(flags, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BackendUnavailableError(
            f"The CPU kernels need a C compiler (cc, or set CC) and a writable {library.parent} "
            f"(set XDG_CACHE_HOME): {error}"
        ) from error


def _compile(flags: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder) / library.name
        compiler = shlex.split(os.environ.get("CC") or "cc")
        command = [*compiler, *flags, str(_SOURCES / "decoder.c"), "-o", str(built), "-lm"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise BackendUnavailableError(
                f"The CPU kernels did not compile: {result.stderr.strip()[:500]}"
            )
        built.replace(library)
