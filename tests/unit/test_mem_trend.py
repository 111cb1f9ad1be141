import random

import pytest
from pytest import approx

from tracer.analysis import account
from tracer.series import History
from tracer.target.cgroups import find_groups

MB = 1_000_000


def trend_of(size_at, samples):
    history = History()
    for second in range(samples + 1):
        history.append(second, [size_at(second)])
    return account.trend_of(history.seconds, history.levels[:, 0], rivals=1)


@pytest.mark.parametrize("samples", [48, 120, 5000])
@pytest.mark.parametrize(
    ("shape", "verdict"),
    [
        (lambda t, n: 10 * MB, "steady"),
        (lambda t, n: 50 * MB * t // n, "growing"),
        (lambda t, n: 10 * MB * (10 * t // n), "growing"),
        (lambda t, n: 50 * MB * t // n + 5 * MB * (t % 3), "growing"),
        (lambda t, n: 5 * MB * ((t + 1) % 3), "steady"),
        (lambda t, n: 100 * MB - 50 * MB * t // n, "steady"),
        (lambda t, n: 40_000 * t // n, "steady"),
        (lambda t, n: 50 * MB * (t > n / 2), "steady"),
        (lambda t, n: 50 * MB * min(2 * t, n) // n, "steady"),
    ],
    ids=["flat", "leak", "stairs", "leak in churn", "churn", "falls", "a few pages", "one step", "warm-up"],
)
def test_verdicts(shape, verdict, samples):
    assert trend_of(lambda second: shape(second, samples), samples).verdict == verdict


def test_a_leak_that_begins_late_has_its_own_rate():
    trend = trend_of(lambda second: MB * max(0, second - 5000), 10_000)
    assert (trend.verdict, trend.bytes_per_second) == ("growing", approx(MB, rel=0.05))


def test_churn_is_not_called_growing():
    chance = random.Random(1)
    trends = [trend_of(lambda _: chance.randrange(50 * MB), 12) for _ in range(2000)]
    assert sum(trend.verdict == "growing" for trend in trends) <= 2


def test_too_few_samples_clear_nobody():
    assert trend_of(lambda _: MB, 1).verdict == "undecided"


def test_each_limit_above_a_cgroup_has_its_room(tmp_path):
    for level, limit, used in (("a", 1000, 900), ("a/b", "max", 10), ("a/b/c", 500, 10)):
        (directory := tmp_path / level).mkdir()
        (directory / "memory.max").write_text(f"{limit}\n")
        (directory / "memory.current").write_text(f"{used}\n")
        (directory / "memory.stat").write_text("anon 1\ninactive_file 50\n")
    mounts = f"30 20 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw"
    rooms = [group.memory_room(10_000) for group in find_groups("0::/a/b/c\n", mounts, "memory")]
    assert rooms == [540, None, 150, None]
