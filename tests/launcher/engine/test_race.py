"""Which candidate a race chooses, and when it is run at all. The card's clock is replaced by one that is scripted."""

from dataclasses import replace

import pytest
import torch

from gpuplan.launcher.engine.fast_paths import race
from gpuplan.launcher.engine.fast_paths.race import Racer, records_folder
from gpuplan.planner.hardware.profiles import load_profile

(CARD,) = load_profile("1xh100").devices


@pytest.fixture
def choose(monkeypatch):
    """Race candidates that are named by their times. It gives the winner, and those that were run."""
    ran = []

    def seconds(run):
        run(1)
        return ran[-1]

    def run(candidate, _turn):
        if candidate == "too large":
            raise RuntimeError("out of resource: shared memory")
        if candidate == "no room":
            raise torch.OutOfMemoryError
        ran.append(candidate)
        return torch.full((3, 4), 1.1 if candidate == 0.1 else 1.0)  # the quickest is wrong

    def choose_among(candidates, racer=None, name="a product"):
        ran.clear()
        racer = racer or Racer(CARD)
        vars(racer).setdefault("_has_clock", True)
        return racer.choose(name, candidates, lambda: run), set(ran)

    monkeypatch.setattr(race, "_seconds", seconds)
    return choose_among


@pytest.mark.parametrize(
    ("candidates", "winner"),
    [([1.0, 0.8, 0.5], 0.5), ([1.0, 0.97], 1.0), ([1.0, 0.1, 0.8], 0.8), ([1.0, "too large", 0.8], 0.8)],
    ids=["the quickest", "a draw", "one is wrong", "one cannot run"],
)
def test_the_quickest_that_is_right_wins_and_a_later_start_runs_nothing(candidates, winner, choose):
    assert choose(candidates)[0] == winner
    assert choose(candidates) == (winner, set())


def test_a_record_holds_for_one_card_one_shape_and_one_list_of_candidates(choose):
    choose([1.0, 0.5])
    assert choose([1.0, 0.5], Racer(replace(CARD, name="Another")))[1]
    assert choose([1.0, 0.5], name="another product")[1]
    assert choose([1.0, 0.5, 0.2])[0] == 0.2


def test_beside_a_neighbour_or_with_no_clock_it_goes_by_counts_and_keeps_nothing(choose):
    clockless = Racer(CARD)
    vars(clockless)["_has_clock"] = False
    for racer in (Racer(replace(CARD, utilization_percent=90)), clockless, Racer()):
        assert choose([1.0, 0.5], racer) == (1.0, set())
    assert not records_folder().exists()


def test_with_no_room_for_the_race_it_goes_by_counts_and_keeps_nothing(choose):
    assert choose(["no room", 0.5]) == ("no room", set())
    assert not records_folder().exists()


def test_once_its_time_is_up_the_rest_go_by_counts_then_and_later(choose):
    racer = Racer(CARD)
    racer.seconds = race.RACING_SECONDS
    assert choose([1.0, 0.5], racer) == choose([1.0, 0.5]) == (1.0, set())


@pytest.mark.parametrize("text", ["", '{"winner": "0.', "[]", '{"winner": "__import__"}'])
def test_a_damaged_record_is_raced_again(text, choose):
    choose([1.0, 0.5])
    (file,) = records_folder().iterdir()
    file.write_text(text)
    assert choose([1.0, 0.5]) == (0.5, {1.0, 0.5})


def test_a_cache_that_cannot_be_written_costs_only_the_record(choose):
    records_folder().write_text("a file in the folder's place")
    assert choose([1.0, 0.5])[0] == 0.5
