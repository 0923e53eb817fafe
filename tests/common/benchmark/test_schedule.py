"""The benchmark's choices and figures, on a simulated machine whose true speeds are known."""

import random

import pytest

from common.benchmark.figures import best_length, method_figures, sweep
from common.benchmark.intervals import paired_interval, ratio_interval
from common.benchmark.measurements import PLAINLY, Measured, Measurement, Round, Setting
from common.benchmark.options import BenchOptions
from common.benchmark.schedule import Schedule
from common.benchmark.verdict import verdict_of

TOKENS = 200


class Machine:
    """A plain step takes one second. `load` gives the slowdown of the n-th measurement."""

    def __init__(self, chance=0.5, drafting=0.05, verifying=0.02, load=lambda n: 1, noise=0.01):
        self.chance, self.drafting, self.verifying = chance, drafting, verifying
        self.load, self.noise, self.order, self.draw = load, noise, [], random.Random(0)

    def gains(self, prompt, length):
        draw, gains = random.Random(prompt), []
        while sum(gains) < TOKENS:
            gains.append(
                next((n for n in range(length) if draw.random() > self.chance), length) + 1
            )
        return gains

    def prompt(self, each, number, slowdown):
        length, concurrency = each.setting.draft_length, each.round.concurrency
        gains = self.gains(number, length)
        steps = len(gains) * slowdown * self.draw.gauss(1, self.noise)
        latency = steps * (1 + length * (self.drafting + self.verifying * concurrency))
        return Measured(
            number,
            tokens=sum(gains),
            gains=gains,
            seconds=latency / concurrency,
            latency=latency,
            drafting_seconds=steps * length * self.drafting,
        )

    def measure(self, wanted):
        taken = {}
        for each in wanted:
            slowdown, numbers = self.load(len(self.order)), range(each.round.first, each.round.last)
            self.order.append(each)
            taken[each] = [self.prompt(each, number, slowdown) for number in numbers]
        return taken


def benchmark(machine, restarts=False, available=128, **settings):
    given = {"model": "m", "data": "d", "draft_model_dir": "x", "num_requests": 128} | settings
    options = BenchOptions(**given)
    schedule = Schedule(
        options, ["none", "draft"], available, 0, restarts, machine.measure, lambda: True
    )
    gates = schedule.run()
    points = sweep(schedule.taken, 3)
    best = [p for p in points if p.draft_length == schedule.recommended_length(p.concurrency)]
    return verdict_of(best, points[0], "draft", "an engine", options.tree), points, gates


@pytest.mark.parametrize("restarts", [False, True])
def test_it_finds_the_length_that_pays_and_where_it_stops_paying(restarts):
    # Two drafted tokens gain 1.75 for 1.24 steps. One gains 1.5, which 20 requests use up.
    verdict, points, _ = benchmark(Machine(drafting=0.1), restarts)
    assert (verdict.pays, verdict.concurrency, verdict.draft_length) == (True, 1, 2)
    low, high = verdict.speedup_ci95
    assert low < verdict.speedup == pytest.approx(1.75 / 1.24, rel=0.02)
    assert high - low < 0.05
    assert 16 < verdict.break_even_concurrency < 28
    assert "at 1 request with 2 drafted tokens; break-even at about" in verdict.text
    assert [p.draft_length for p in points if p.concurrency == 64] == [1]


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        (Machine(chance=0.03), "acceptance"),
        (Machine(drafting=0.7), "draft-cost"),
        (Machine(verifying=0.7), "verify-cost"),
    ],
)
def test_if_nothing_pays_it_says_so_first_and_why(machine, reason):
    verdict, points, _ = benchmark(machine)
    assert (verdict.pays, verdict.reason) == (False, reason)
    assert verdict.text.startswith("No speed-up on an engine")
    assert {point.concurrency for point in points} == {1}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("busy_for", [1, 2, 3, 4, 5, 8, 15, 40])
def test_a_load_during_the_first_part_gives_a_weak_draft_no_speed_up(restarts, busy_for):
    machine = Machine(chance=0.09, drafting=0.1, load=lambda n: 4 if n < busy_for else 1)
    verdict, points, _ = benchmark(machine, restarts, num_requests=32, search=False)
    assert not verdict.pays
    speedup = points[0].methods["draft"].speedup
    assert speedup is None or speedup == pytest.approx(1.1 / 1.36, rel=0.03)


def test_a_small_drift_of_a_server_widens_the_interval():
    steady, drifting = (
        benchmark(Machine(load=load), True, search=False)[0].speedup_ci95
        for load in (lambda n: 1, lambda n: 1.15 if n < 16 else 1)
    )
    assert drifting[0] < steady[0] < steady[1] < drifting[1]


def test_a_speed_up_above_the_acceptance_length_is_withheld():
    verdict, points, _ = benchmark(Machine(drafting=-0.1), search=False)
    assert (verdict.pays, verdict.speedup, verdict.reason) == (False, None, "timing")
    assert "more than the acceptance length" in points[0].methods["draft"].speedup_withheld


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("least", "outcome"), [(1.2, "passed"), (1.565, "undecided"), (1.8, "failed")]
)
def test_a_speed_gate_measures_further_only_while_it_is_undecided(restarts, least, outcome):
    machine = Machine()
    [gate] = benchmark(machine, restarts, num_requests=8, search=False, min_speedup=least)[2]
    assert (gate.outcome, gate.prompts) == (outcome, 64 if outcome == "undecided" else 8)


def test_with_no_prompt_left_a_speed_gate_times_the_same_ones_again():
    machine = Machine(noise=0.12)
    [gate] = benchmark(machine, available=6, search=False, min_speedup=1.4)[2]
    assert gate.prompts == 6
    assert max(each.round.repeat for each in machine.order) > 0


def test_figures_are_tokens_per_step():
    steps, prompts = ([1] * 4, [4, 4], [1, 2, 3], [1]), Round(1, 0, 4)
    taken = {
        Measurement(PLAINLY, prompts): [Measured(tokens=10, seconds=1, gains=[1] * 9)] * 4,
        Measurement(Setting("draft", 3), prompts): [
            Measured(tokens=10, seconds=2, gains=g) for g in steps
        ],
    }
    figures = method_figures(taken, Setting("draft", 3), 1)
    assert figures.acceptance_length == 1.9
    assert figures.acceptance_by_position == [0.4, 0.3, 0.2]
    assert figures.speedup == 0.5


@pytest.mark.parametrize("prompts", [2, 3, 5, 30])
def test_the_intervals_hold_the_true_value_95_times_in_100_however_few_the_prompts(prompts):
    draw, held, held_in_pairs = random.Random(0), 0, 0
    for _ in range(2000):
        steps = [draw.randint(40, 60) for _ in range(prompts)]
        own, other = ([(n * draw.gauss(mean, 0.1), n) for n in steps] for mean in (1.5, 1.0))
        low, high = ratio_interval(own, 9)
        held += low < 1.5 < high
        low, high = paired_interval(own, other)
        held_in_pairs += low < 1.5 < high
    assert [held / 2000, held_in_pairs / 2000] == pytest.approx([0.95, 0.95], abs=0.015)


def test_the_shortest_draft_that_is_not_clearly_beaten_is_recommended():
    assert best_length({1: 1.5, 3: 2.0, 5: 2.02}) == 3
    assert best_length({3: None, 5: 0.6, 1: 0.9}) == 1
    assert best_length({3: None, 1: None}) == 3
