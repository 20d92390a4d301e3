import numpy as np
import pytest

from benchmarks.experiments import SCENARIOS, simulate, unit_steps
from clmsite.experiments.inference import SPLIT_ALPHA, Moments, difference, split_p_value


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_equal_arms_rarely_differ_however_often_they_are_looked_at(scenario):
    random = np.random.default_rng(1)
    outcomes = [simulate(random, scenario, 2000) for _ in range(200)]
    assert np.mean([outcome.differed for outcome in outcomes]) <= 0.05
    assert np.mean([outcome.naive for outcome in outcomes]) > 0.25  # The simulation can tell.


def test_a_gain_of_a_fifth_is_found():
    random = np.random.default_rng(1)
    outcomes = [simulate(random, SCENARIOS[0], 20_000, gain=0.2) for _ in range(30)]
    assert all(outcome.lower_after for outcome in outcomes)


def test_the_simulation_sums_units_as_the_product_does(run, serve, results):
    experiment = run()
    records = serve(experiment, "b", 5, turns=3, spread=1)
    values = np.array([record.total_ms for record in records])
    simulated = unit_steps(np.repeat(np.arange(5), 3), values, rate=False).sum(axis=1)
    assert results(experiment).arms[1].arm.tally.moments["total_time"] == pytest.approx(simulated)


def test_no_errors_so_far_is_no_certainty():
    none = Moments(units=20)
    assert difference(none, none, comparisons=1, rate=True).high > 0.2


def test_an_even_split_passes_at_every_look_and_a_leak_does_not():
    tosses = np.random.default_rng(1).integers(2, size=5000).cumsum().tolist()
    assert min(split_p_value([b, n - b]) for n, b in enumerate(tosses, 1)) > SPLIT_ALPHA
    assert split_p_value([5000, 4500]) < SPLIT_ALPHA
