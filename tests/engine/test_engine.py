"""The whole engine on a tiny random model, whose replies change with any fault in the KV."""

import random

import pytest
import torch

from clm_engine.engine import Engine
from clm_engine.errors import InvalidRequestError
from clm_kernels.select import create_backend
from clm_kernels.synthetic import RandomWeights, tiny_spec
from tests.engine.replies import request, run, visible

SPEC = tiny_spec()
SAMPLED = {"temperature": 0.9, "seed": 7, "presence_penalty": 0.3, "logprobs": 2}


@pytest.fixture(params=["auto", "reference"])
def backend(request):
    return create_backend(SPEC, RandomWeights(SPEC), torch.device("cpu"), request.param)


@pytest.fixture
def engine(backend):
    return Engine.from_backend(backend, pool_tokens=2048)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(SPEC.vocab_size), k=length)


@pytest.mark.parametrize("length", [1, 31, 32, 33, 64, 257, 300])
def test_a_hit_gives_the_reply_of_a_cold_run(engine, length):
    cold, *warm = (run(engine, prompt(length), **SAMPLED) for _ in range(3))
    assert [visible(output) for output in warm] == [visible(cold)] * 2
    assert [output.finish.cached_tokens for output in (cold, *warm)] == [0, length - 1, length - 1]


def test_later_and_edited_turns_reuse_what_is_unchanged(engine):
    first = run(engine, prompt(50), max_tokens=30)
    second_turn = [*prompt(50), *first.token_ids, *prompt(9, 1)]
    edited = [*second_turn[:41], (second_turn[41] + 1) % 200, *second_turn[42:]]
    for tokens, cached in ((second_turn, 79), (edited, 41)):
        warm, cold = (run(engine, tokens, prefix_cache=on, **SAMPLED) for on in (True, False))
        assert (warm.finish.cached_tokens, cold.finish.cached_tokens) == (cached, 0)
        assert visible(warm) == visible(cold)


def test_nothing_is_shared_between_tenants_or_salts_or_by_those_who_opt_out(engine):
    scopes = [{"prefix_cache": False}, {}, {"tenant": "a"}, {"tenant": "a", "cache_salt": "b"}]
    assert [run(engine, prompt(70), **scope).finish.cached_tokens for scope in scopes] == [0] * 4
    assert run(engine, prompt(70), **scopes[-1]).finish.cached_tokens == 69


def test_preempted_replies_equal_those_that_ran_alone(backend):
    engine = Engine.from_backend(backend, pool_tokens=256)
    prompts = [prompt(20 + seed, seed) for seed in range(4)]
    together = engine.generate([request(tokens, max_tokens=90, **SAMPLED) for tokens in prompts])
    alone = [
        run(engine, tokens, max_tokens=90, prefix_cache=False, **SAMPLED) for tokens in prompts
    ]
    assert sum(output.finish.preemptions for output in together) > 0
    assert [output.finish.cached_tokens for output in together] == [0] * 4
    assert list(map(visible, together)) == list(map(visible, alone))
    assert engine.stats().used_tokens == 0


def test_choices_differ_are_repeatable_and_share_their_prompt(engine):
    first, again = (engine.generate([request(prompt(400), n=3, **SAMPLED)]) for _ in range(2))
    assert len({tuple(output.token_ids) for output in first}) == 3
    assert list(map(visible, first)) == list(map(visible, again))
    assert engine.stats().computed_tokens == 399 + 6 * 12


def test_a_reply_resumes_from_its_own_tokens(engine):
    whole = run(engine, prompt(10), temperature=1, seed=3, max_tokens=20).token_ids
    rest = run(engine, prompt(10) + whole[:8], temperature=1, seed=3, prefix_cache=False).token_ids
    assert rest == whole[8:]


@pytest.mark.parametrize(("steps", "kept"), [(0, 0), (1, 288), (4, 499)])
def test_a_cancelled_request_frees_its_pages_and_keeps_its_work(engine, steps, kept):
    engine.add(cancelled := request(prompt(500), max_tokens=100))
    for _ in range(steps):
        engine.step()
    [output] = engine.cancel(cancelled.id)
    assert (output.finish.reason, engine.has_work) == ("cancelled", False)
    assert (engine.stats().used_tokens, engine.cancel(cancelled.id)) == (0, [])
    assert run(engine, prompt(500)).finish.cached_tokens == kept


def test_a_reply_ends_with_the_window_and_a_prompt_beyond_it_is_refused_at_once(backend):
    engine = Engine.from_backend(backend, pool_tokens=64)
    finish = run(engine, prompt(60), max_tokens=None).finish
    assert (finish.reason, finish.completion_tokens) == ("length", 4)
    with pytest.raises(InvalidRequestError, match="maximum context length is 64"):
        engine.add(request(prompt(64)))


@pytest.mark.parametrize(
    "settings",
    [{"max_tokens": 0}, {"temperature": float("nan")}, {"n": 17}, {"logit_bias": {200: 1}}],
)
def test_bad_sampling_is_refused_by_name(engine, settings):
    with pytest.raises(InvalidRequestError) as refusal:
        engine.add(request([1], **settings))
    assert [refusal.value.param] == list(settings)
    assert not engine.has_work


def test_running_out_of_memory_fails_the_step_and_spoils_nothing(engine, backend, monkeypatch):
    def out_of_memory(batch):
        raise torch.OutOfMemoryError

    run(engine, prompt(50))
    longer = prompt(50) + prompt(5, 1)
    with monkeypatch.context() as patch:
        patch.setattr(backend, "forward", out_of_memory)
        assert run(engine, longer).finish.reason == "error"
    warm = run(engine, longer, **SAMPLED)
    assert warm.finish.cached_tokens >= 50
    assert visible(warm) == visible(run(engine, longer, prefix_cache=False, **SAMPLED))
