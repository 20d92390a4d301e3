"""CLM beside llama.cpp's server: the same weights in bf16, through HTTP, one after the other.

python benchmarks/serving.py DATA_FOLDER [--peer llama-server --gguf MODEL.gguf] [--model M]
"""

import argparse
import json
import shlex
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import psutil
from chat_load import CLM, Endpoint, Messages, clm_settings, serve, support_policy, user_turns
from tokenizers import Tokenizer

from clm_engine.model.files import resolve_model, weight_files

PEER_FLAGS = ["-fa on", "-fa off", "-fa on -np 4", "-fa off -np 4", "-fa on -np 4 --spec-default"]
POOL_TOKENS = 8192
ENGINE_STAGES = ("queue", "prefill", "decode")
MB = 2**20


def about(story: str, reader: int, question: str = "What happens next?") -> Messages:
    """Another reader's prompt differs from its first tokens on, so it is cold."""
    return [
        {"role": "system", "content": f"{reader} is your reader.\n{story}"},
        {"role": "user", "content": question},
    ]


def compared(
    server: Endpoint, story: Callable[[int], str], data: Path, no_drafts: dict[str, object] | None
) -> dict[str, float]:
    """Tokens per second. `no_drafts` is how to ask for none, if they can be switched off."""
    figures = {}
    server.chat(about("", 0), max_tokens=4)
    if no_drafts is not None:
        colds = [server.chat(about(story(1972), reader), max_tokens=1) for reader in (1, 2, 3)]
        figures["prefill"] = max(r["usage"]["prompt_tokens"] / r["seconds"] for r in colds)
        warm = about(story(1972), 3)
        figures["decode"] = max(server.decode_rate(warm, 64, **no_drafts) for _ in range(3))
    policy, conversations = support_policy(data), user_turns(data / "dialogues_en_sgd.jsonl", 4)
    server.converse(policy, ["Hello"], max_tokens=48)
    figures["support"], _ = server.replay(policy, conversations[:12], clients=4, max_tokens=48)
    return figures


def follow_up(server: Endpoint, story: str) -> dict[str, float]:
    messages = about(story, 4)
    cold = server.chat(messages, max_tokens=1)["seconds"]
    times = []
    for question in ("Who is the main character?", "Where does she fall?", "What does she drink?"):
        reply = server.chat(messages, max_tokens=24)["choices"][0]["message"]["content"]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": question}]
        times.append(server.chat(messages, max_tokens=1)["seconds"])
    return {"cold_ms": cold * 1000, "follow_up_ms": median(times) * 1000}


def overheads(server: Endpoint) -> dict[str, float]:
    """Of 1,000 short requests, once the pool is full."""

    def resident_mb() -> float:
        parent = psutil.Process(server.pid)
        return sum(p.memory_info().rss for p in (parent, *parent.children(recursive=True))) / MB

    outside, memory = [], {}
    for index in range(1, 1001):
        response = server.chat(about("", 5, f"Where is order {index}?"), max_tokens=2)
        engine_ms = sum(response["clm"]["timings_ms"][stage] for stage in ENGINE_STAGES)
        outside.append(response["seconds"] * 1000 - engine_ms)
        if index in (1, 500, 1000):
            memory[f"mb_after_{index}"] = resident_mb()
    return {
        "gateway_ms": median(outside),
        "gateway_p99_ms": quantiles(outside, n=100)[98],
        **memory,
    }


def report(name: str, figures: dict[str, float]) -> dict[str, float]:
    rounded = {key: round(value, 2) for key, value in figures.items()}
    print(name, rounded, file=sys.stderr, flush=True)
    return rounded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer")
    parser.add_argument("--gguf")
    parser.add_argument("--peer-flags", action="append", help="one set to try; repeatable")
    options = parser.parse_args()
    folder = resolve_model(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    book = tokenizer.encode((options.data / "longtext_alice.txt").read_text("utf-8")[:40_000]).ids

    def story(tokens: int) -> str:
        return tokenizer.decode(book[:tokens])

    measure = partial(compared, story=story, data=options.data)
    with tempfile.TemporaryDirectory() as data_dir:
        settings = clm_settings(data_dir, options.model, POOL_TOKENS)
        with serve([*CLM, "serve"], options.model, settings) as server:
            figures = measure(server, no_drafts={"clm": {"suffix": "off"}})
            figures |= follow_up(server, story(3972)) | overheads(server)
    figures["weights_mb"] = sum(path.stat().st_size for path in weight_files(folder)) / MB
    results = {"clm": report("clm", figures)}

    peers = {}
    for flags in (options.peer_flags or PEER_FLAGS) if options.peer else ():
        threads = str(psutil.cpu_count(logical=False))
        command = [options.peer, "-m", options.gguf, "-c", "16384", "-t", threads]
        with serve([*command, *shlex.split(flags)], options.model, {}) as server:
            peers[flags] = report(flags, measure(server, no_drafts=None if "spec" in flags else {}))
    if peers:
        works = {work for peer in peers.values() for work in peer}
        best = {work: max(peer.get(work, 0) for peer in peers.values()) for work in works}
        results |= {
            **peers,
            "ratio": {work: round(figures[work] / best[work], 2) for work in works},
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
