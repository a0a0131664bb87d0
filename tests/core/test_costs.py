"""Whether a hit is worth loading, from given rates."""

from kvd_client.engine.costs import Costs
from kvd_client.engine.trace import Tier


def engine_like_a_gpu(min_hit_tokens=None):
    """A token of a prefill takes 0.1 ms, and a decode step 20 ms."""
    costs = Costs(16, min_hit_tokens)
    costs.note_step([4000, 1], 0.4001)
    costs.note_step([1, 1], 0.02)
    return costs


def is_loaded(costs, tokens, tier=Tier.HOST):
    return costs.is_worth_loading(tokens, tier, is_layerwise=False)


def test_everything_is_loaded_until_a_prefill_has_been_timed():
    costs = Costs(16, None)
    costs.running_requests = 1
    costs.note_step([1], 100.0)
    assert is_loaded(costs, 16)


def test_steps_sat_out_count_against_the_delay_of_the_whole_batch():
    costs = engine_like_a_gpu()
    for steps in (3, 2, 300, 2):
        costs.note_load_steps(steps)
    shortest = {}
    for running in (0, 1, 9):
        costs.running_requests = running
        shortest[running] = next(n for n in range(16, 999, 16) if is_loaded(costs, n))
    assert shortest == {0: 16, 1: 208, 9: 48}


def test_slow_loads_do_not_switch_hits_off_for_good():
    costs = engine_like_a_gpu()
    costs.running_requests = 1
    for _ in range(4):
        assert is_loaded(costs, 1000)
        costs.note_load_steps(300)
    assert not is_loaded(costs, 1000)
    for _ in range(32):
        costs.note_skipped_hit()
    assert is_loaded(costs, 1000)


def test_tier_that_is_slower_than_computing_is_skipped_for_that_size_and_tried_again():
    costs = engine_like_a_gpu()
    for _ in range(4):
        assert is_loaded(costs, 5000, Tier.DISK)
        costs.note_copy(Tier.DISK, 5000, 2.0)
    assert not is_loaded(costs, 5000, Tier.DISK)
    assert is_loaded(costs, 5000, Tier.HOST) and is_loaded(costs, 50_000, Tier.DISK)
    for _ in range(32):
        costs.note_skipped_hit()
    assert is_loaded(costs, 5000, Tier.DISK)


def test_min_hit_tokens_overrides_the_rates_both_ways():
    eager, lazy = engine_like_a_gpu(0), engine_like_a_gpu(1000)
    eager.running_requests = 1
    assert is_loaded(eager, 16)
    assert (is_loaded(lazy, 999), is_loaded(lazy, 1000)) == (False, True)
