"""Who is served first, by the rule alone."""

import math

import pytest

from stagemesh.urgency import HIGH, LOW, FairLine, Urgency

NOW = 100.0


def test_the_order_of_claims():
    claims = [
        Urgency(is_heard=True, runs_out_at=NOW - 1),
        Urgency(is_heard=True, runs_out_at=NOW + 0.1, place=9),
        Urgency(HIGH, place=9),
        # New callers: by their places, and then by when they came.
        Urgency(is_heard=True, place=1, admitted_at=NOW),
        Urgency(is_heard=True, place=2, admitted_at=NOW - 2),
        Urgency(is_heard=True, place=2, admitted_at=NOW - 1),
        Urgency(is_heard=True, runs_out_at=NOW + 1),
        Urgency(is_heard=False),
        Urgency(HIGH, is_heard=True, runs_out_at=NOW + 3),
        Urgency(is_heard=True, runs_out_at=NOW + 600),
        Urgency(LOW, place=1),
        Urgency(LOW, is_heard=True, place=2, runs_out_at=NOW - 1),
    ]
    ranks = [each.rank(NOW) for each in claims]
    assert ranks == sorted(set(ranks))


def test_a_listener_grows_more_urgent_as_its_sound_plays():
    playing, new = Urgency(is_heard=True, runs_out_at=NOW + 2), Urgency(is_heard=True)
    assert playing.rank(NOW) > new.rank(NOW) and playing.rank(NOW + 1.9) < new.rank(NOW + 1.9)
    assert (playing.slack(NOW), new.slack(NOW)) == (2, math.inf)


def test_clients_take_turns():
    line = FairLine()
    joined = [(line.join(client), client) for client in "aaaabbc"]
    assert "".join(client for _, client in sorted(joined)) == "abcabaa"


def test_a_newcomer_joins_where_the_line_is_being_served():
    line = FairLine()
    flood = [line.join("flood") for _ in range(1000)]
    for place in flood[:500]:
        line.leave("flood", place, was_served=True)
    # Not further to the front, where its own many requests would hold the flood up.
    assert [line.join("other") for _ in range(3)] == flood[500:503]


def test_requests_that_leave_from_the_back_send_no_newcomer_there():
    line = FairLine()
    flood = [line.join("flood") for _ in range(1000)]
    for place in flood[500:-1]:
        line.leave("flood", place, was_served=False)
    assert line.join("one") == flood[0]
    line.leave("flood", flood[-1], was_served=True)
    assert line.join("two") == flood[1]


def test_a_client_with_no_requests_left_is_forgotten():
    line = FairLine()
    places = [line.join("a") for _ in range(5)]
    for place in places:
        line.leave("a", place, was_served=False)
    assert line.join("a") == places[0]


def test_a_stage_is_less_urgent_by_the_sound_that_it_has_supplied():
    urgency = Urgency(is_heard=True, supplied=0.16)
    assert urgency.is_starting and urgency.rank(100)[0] == 0.5
    urgency.supplied = 1.2
    assert not urgency.is_starting and urgency.rank(100)[0] == pytest.approx(1.5)
    urgency.follow(0.1, now=100)
    urgency.follow(0.3, now=100.5)
    assert urgency.slack(100.5) == pytest.approx(0.7)
    urgency.follow(2.0, now=101)
    assert urgency.slack(101) == 2
    urgency.follow(math.inf, now=102)
    urgency.follow(0.1, now=200)
    assert urgency.slack(200) == pytest.approx(1.2)
