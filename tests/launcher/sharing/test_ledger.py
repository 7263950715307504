import os
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from gpuplan.launcher.sharing.asker import RecentUse
from gpuplan.launcher.sharing.board import Board, Post, Posted
from gpuplan.launcher.sharing.entries import Ask, Holding, Offer
from gpuplan.launcher.sharing.ledger import Ledger, read_asks, read_ledgers
from gpuplan.planner.hardware.profiles import load_profile

GIB = 2**30
(CARD,) = load_profile("a100-80gb").devices


def holding(full, floor, can_leave=False):
    return Holding(
        used_bytes=full * GIB,
        budget_bytes=full * GIB,
        full_bytes=full * GIB,
        floor_bytes=floor * GIB,
        can_leave=can_leave,
    )


def ledger_of(holdings, *asks):
    """Each ask is its size and its use, in GiB, on a card of 80."""
    used = sum(one.used_bytes for one in holdings.values()) + sum(used for _, used in asks) * GIB
    posted = (
        Posted(Ask(since=0, device=CARD.uuid, size_bytes=size * GIB, used_bytes=used * GIB), str(n), "ann", 0)
        for n, (size, used) in enumerate(asks)
    )
    return Ledger(replace(CARD, total_bytes=80 * GIB, free_bytes=80 * GIB - used), tuple(posted), holdings)


def test_all_caches_shrink_before_any_replica_leaves():
    runs = {"a": holding(50, 20, can_leave=True), "b": holding(30, 20)}
    assert ledger_of(runs, (20, 0)).shares() == {"a": 35 * GIB, "b": 25 * GIB}
    assert ledger_of(runs, (40, 0)).shares() == {"a": 20 * GIB, "b": 20 * GIB}
    assert ledger_of(runs, (41, 0)).shares() == {"a": 0, "b": 30 * GIB}


def test_what_an_asker_has_taken_is_not_given_twice_and_its_headroom_comes_as_it_fills():
    runs = {"a": holding(60, 20)}
    assert [ledger_of(runs, (20, used)).shares(2 * GIB)["a"] // GIB for used in (0, 10, 19, 20)] == [60, 60, 59, 58]


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 14), st.booleans()), max_size=3),
    st.lists(st.integers(1, 60), max_size=3),
)
def test_the_shares_meet_every_ask_that_can_be_met_and_keep_every_floor(runs, sizes):
    holdings = {str(n): holding(floor + cache, floor, leaves) for n, (floor, cache, leaves) in enumerate(runs)}
    ledger = ledger_of(holdings, *((size, 0) for size in sizes))
    shares = ledger.shares()
    assert (sum(shares.values()) + sum(sizes) * GIB <= 80 * GIB) == (ledger.askable_bytes >= 0)
    for name, one in holdings.items():
        assert one.floor_bytes <= shares[name] <= one.full_bytes or (one.can_leave and not shares[name])


def test_memory_that_has_lain_unused_for_ten_minutes_is_given_back():
    use = RecentUse(20, now=0)
    samples = [(0, 1), (8, 300), (3, 599), (3, 601), (3, 901), (25, 902), (0, 1503)]
    assert [use.kept_bytes(used, now) for used, now in samples] == [20, 20, 20, 8, 3, 20, 0]


def test_a_silent_asker_loses_its_memory_and_a_silent_run_is_not_counted_on(monkeypatch):
    board = Board()
    posts = Post(board), Post(board)
    posts[0].write(Ask(since=0, device=CARD.uuid, size_bytes=GIB))
    posts[1].write(Offer(since=0, holdings={CARD.uuid: holding(30, 10, can_leave=True)}))
    written_at = os.stat(board.folder / posts[0].name).st_ctime
    for seconds, num_asks, least_gib in ((1, 1, 0), (40, 1, 30), (601, 0, 30)):
        monkeypatch.setattr("time.time", lambda: written_at + seconds)  # noqa: B023
        (ledger,) = read_ledgers(board, [CARD])
        assert (len(ledger.asks), ledger.holdings[posts[1].name].least_bytes) == (num_asks, least_gib * GIB)


def test_an_entry_whose_folder_is_cleaned_away_comes_back_with_its_next_write():
    board, ask = Board(), Ask(since=0, device=CARD.uuid, size_bytes=GIB)
    post = Post(board)
    post.write(ask)
    (board.folder / post.name).unlink()
    board.folder.rmdir()
    post.write(ask)
    assert [posted.entry for posted in read_asks(board)] == [ask]


def test_what_an_asker_has_just_allocated_is_not_given_again_though_it_has_yet_to_say_so():
    ledger = ledger_of({"a": holding(60, 20)}, (20, 20))
    (ask,) = ledger.asks
    lagging = replace(ledger, asks=(replace(ask, entry=replace(ask.entry, used_bytes=0, is_met=True)),))
    assert lagging.pressing().shares() == {"a": 60 * GIB}
