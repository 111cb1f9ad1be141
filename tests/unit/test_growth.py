"""The test of growth, on seeded series of known shapes."""

import numpy as np
import pytest
from pytest import approx

from tracer.growth import GROWING, STEADY, UNDECIDED, judge
from tracer.series import MOST_READINGS, History, surplus

DAY = 86_400


def random(seed=1):
    return np.random.default_rng(seed)


def looks(seconds, levels, every=1, **options):
    """The judgement after each reading, as a live run has it."""
    history = History()
    for number, (moment, row) in enumerate(zip(seconds, np.reshape(levels, (len(seconds), -1)))):
        history.append(moment, row)
        if number % every == 0:
            yield moment, judge(history.seconds, history.levels, **options)


def alarms(seconds, levels, **options):
    return [moment for moment, judged in looks(seconds, levels, **options) if GROWING in judged.verdict]


def final(seconds, levels, **options):
    return judge(np.asarray(seconds, float), np.reshape(levels, (len(seconds), -1)) * 1.0, **options)


def wandering(generator, seconds, count, life):
    """Full caches: each returns to its mean over about `life` seconds."""
    levels = generator.normal(size=(len(seconds), count))
    for row, gap in enumerate(np.diff(seconds), 1):
        kept = np.exp(-gap / life)
        levels[row] = kept * levels[row - 1] + np.sqrt(1 - kept**2) * levels[row]
    return levels


SHAPES = {  # the level at a time, the time from which it must be growing, and its rate
    "line": (lambda t: 100 * t, 17, 100),
    "late start": (lambda t: 100 * np.maximum(t - 60, 0), 80, 100),
    "after a jump": (lambda t: 100 * t + 1e7 * (t > 2), 20, 100),
    "after a spike": (lambda t: 100 * t + 1e7 * (t == 3), 60, 100),
    "a block in five seconds": (lambda t: 500 * (t // 5), 50, 100),
    "bursts": (lambda t: 1500 * (t // 15), 140, 100),
    "rising sawtooth": (lambda t: 100 * t + 2000 * (t % 4), 70, 100),
    "amid noise": (lambda t: 100 * t + random().normal(0, 100, len(t)), 70, 100),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_rise_is_found_in_time_and_keeps_its_verdict(shape):
    level, due, rate = SHAPES[shape]
    seconds = np.arange(0.0, 240)
    judged = dict(looks(seconds, level(seconds)))
    assert [moment for moment in seconds[due:] if judged[moment].verdict[0] != GROWING] == []
    assert judged[seconds[-1]].rate[0] == approx(rate, rel=0.1)


@pytest.mark.parametrize(
    "level",
    [
        lambda t: 0 * t + 5,
        lambda t: -t,
        lambda t: 1e6 * (t > 30),
        lambda t: 1e6 * np.searchsorted([2, 9, 15], t),
        lambda t: 1e6 * np.minimum(t, 9),
        lambda t: 1e6 * (1 - np.exp(-t / 3)) // 1000,
        lambda t: t % 10,
        lambda t: 1000 * (t > 70) + random().normal(0, 10, len(t)),
    ],
    ids=["flat", "falling", "one step", "three steps", "start-up", "warm-up", "sawtooth", "step amid noise"],
)
def test_what_only_looks_like_growth_raises_no_alarm_and_ends_steady(level):
    seconds = np.arange(0.0, 150)
    assert alarms(seconds, level(seconds)) == []
    assert final(seconds, level(seconds)).verdict[0] == STEADY


def test_a_handful_of_uneven_readings_gives_a_verdict_and_a_rate():
    for seed in range(50):
        generator = random(seed)
        seconds = np.cumsum(generator.uniform(3, 7, 9))
        levels = 1e6 + 1e4 * wandering(generator, seconds, 40, 100)
        levels[:, 0] = 1e8 + 56_000 * (seconds + generator.uniform(-0.2, 0.2, 9))
        judged = judge(seconds, levels)
        assert np.flatnonzero(judged.verdict == GROWING).tolist() == [0]
        assert judged.rate[0] == approx(56_000, rel=0.1)


@pytest.mark.parametrize("life", [1, 30, 600])
def test_looking_every_second_at_many_series_raises_few_false_alarms(life):
    seconds, generator = np.arange(0.0, 90), random(life)
    raised = sum(bool(alarms(seconds, wandering(generator, seconds, 500, life))) for _ in range(4))
    assert raised == 0


def test_a_count_that_wanders_by_single_blocks_raises_few_false_alarms():
    seconds, generator = np.arange(0.0, 120, 2), random()
    rates = 10 ** generator.uniform(-1.5, 0.5, 2000)
    steps = generator.poisson(rates, (60, 2000)) - generator.poisson(rates, (60, 2000))
    assert alarms(seconds, np.cumsum(steps, axis=0)) == []


def test_the_more_series_move_the_more_evidence_each_needs():
    seconds = np.arange(0.0, 55)
    alone = (seconds // 5)[:, None]
    among_many = np.hstack([alone, random().normal(size=(55, 1000))])
    assert (final(seconds, alone).verdict[0], final(seconds, among_many).verdict[0]) == (GROWING, UNDECIDED)
    assert final(seconds, among_many, enough=[10] + [np.inf] * 1000).verdict[0] == GROWING


def test_a_queue_may_be_suspected_as_it_first_fills_but_never_again():
    seconds = np.arange(0.0, 600)
    assert max(alarms(seconds, np.abs((seconds + 25) % 50 - 25)), default=0) < 35


def test_a_cache_is_no_longer_growing_once_it_has_been_full_for_a_third_as_long_as_it_filled():
    seconds = np.arange(0.0, 120)
    judged = dict(looks(seconds, np.minimum(seconds, 60)))
    assert [judged[moment].verdict[0] for moment in (60, 90, 100)] == [GROWING, STEADY, STEADY]


def test_a_rise_that_begins_after_a_week_is_found_within_a_minute_and_dropped_when_it_ends():
    seconds = np.concatenate([np.arange(0.0, 7 * DAY, 3000), 7 * DAY + np.arange(400.0)])
    found = alarms(seconds, np.clip(seconds - 7 * DAY - 100, 0, 100))
    assert 100 < min(found) - 7 * DAY < 160 and 200 < max(found) - 7 * DAY < 300


def test_a_gain_that_is_too_small_to_matter_is_steady():
    seconds = np.arange(30.0)
    assert final(seconds, np.column_stack([seconds, seconds]), least=[20, 40]).verdict.tolist() == [
        GROWING,
        STEADY,
    ]


def test_stated_errors_cover_the_truth_as_often_as_they_claim():
    seconds = np.arange(60.0)
    judged = final(seconds, np.cumsum(random().poisson(3, (60, 1000)), axis=0))
    off = np.abs(judged.rate - 3) / judged.error
    assert 0.6 < np.mean(off < 1) < 0.75 and np.mean(off < 2) > 0.9


def test_too_few_readings_decide_nothing():
    assert [final(range(0, 20 * n, 20), [5] * n).verdict[0] for n in (1, 2, 3)] == [UNDECIDED] * 2 + [STEADY]


def test_a_history_is_bounded_holds_real_readings_and_thins_as_a_recording_does():
    history, kept = History(), {}
    for second in map(float, range(1000)):
        history.append(second, [second] * (1 + (second > 500)))
        kept[second] = 1
        for dropped in surplus(kept, MOST_READINGS, np.inf, 0):
            del kept[dropped]
    assert history.seconds.tolist() == list(kept) and len(kept) == MOST_READINGS
    assert history.seconds[[0, -3, -2, -1]].tolist() == [0, 997, 998, 999]
    assert history.levels.tolist() == [[second, second * (second > 500)] for second in kept]
