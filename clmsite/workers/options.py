"""Command-line flags that choose the model and how it runs. Each overrides its setting."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Mapping
from typing import Any, get_args

from django.conf import settings

from clm_engine.protocol import DType, EngineConfig


def add_model_flags(parser: ArgumentParser) -> None:
    config = settings.CLM
    parser.add_argument(
        "--model", default=config.model, help="a hub name or a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--dtype", default=config.dtype, choices=get_args(DType), help="default: %(default)s"
    )
    parser.add_argument(
        "--window",
        default=config.window,
        type=_token_count,
        metavar="TOKENS",
        help="the most tokens in a prompt and its reply (default: what model and pool allow)",
    )
    parser.add_argument(
        "--pool-tokens",
        default=config.pool_tokens,
        type=_token_count,
        metavar="N",
        help="the size of the KV pool (default: from free memory)",
    )


def engine_config(options: Mapping[str, Any]) -> EngineConfig:
    return EngineConfig(
        model=options["model"],
        dtype=options["dtype"],
        window=options["window"],
        pool_tokens=options["pool_tokens"],
        device=settings.CLM.device,
        kernels=settings.CLM.kernels,
        threads=settings.CLM.threads,
    )


def _token_count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**40:
        raise ArgumentTypeError(f"expected a positive number of tokens, not {text!r}")
    return int(text)
