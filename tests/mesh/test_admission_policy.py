"""The gate's policy, on a fake clock."""

import pytest

from admission_model import Model
from stagemesh.urgency import HIGH, LOW
from stagemesh_coordinator.admission.audience import Ticket
from stagemesh_coordinator.admission.gate import Gate

SCHEDULERS = pytest.mark.parametrize("earliest_first", [False, True])


def dry_share(answers):
    admitted = [each for each in answers if each.first_sound_at]
    return sum(each.ran_dry for each in admitted) / len(admitted)


def closed_gate(max_wait=1, **ticket):
    """At time 1, its only listener has been dry for half a second."""
    gate, late = Gate(max_wait), Ticket(caller=99, **ticket)
    assert gate.arrive(late, 0)
    gate.hear(late, 0.5, 0)
    return gate, late


@SCHEDULERS
@pytest.mark.parametrize("throughput", [150, 400])
def test_nobody_waits_under_capacity(earliest_first, throughput):
    model = Model(earliest_first=earliest_first, throughput=throughput)
    answers = model.run(0.65, 60)
    assert not any(each.waited or each.refusal or each.ran_dry for each in answers)
    assert model.gate.spare(model.now) > 0.5


@SCHEDULERS
@pytest.mark.parametrize(("throughput", "load"), [(400, 1.3), (400, 2), (150, 2), (30, 2)])
def test_listeners_stay_whole_over_capacity(earliest_first, throughput, load):
    model = Model(earliest_first=earliest_first, throughput=throughput)
    answers = model.run(load, 50)
    assert dry_share(answers) < 0.01
    assert model.sound > 0.9 * throughput * 50
    assert any(each.refusal for each in answers)
    assert max(each.waited for each in answers) < 1.05
    assert model.gate.spare(model.now) == 0
    model.run(0.3, 30)
    assert model.gate.spare(model.now) > 0.5 and not model.gate.is_refusing(model.now)


@SCHEDULERS
def test_without_the_gate_they_run_dry(earliest_first):
    model = Model(max_wait=None, earliest_first=earliest_first, throughput=150)
    answers = model.run(2, 40)
    assert dry_share(answers) > 0.5 and not any(each.refusal for each in answers)
    assert model.gate.spare(model.now) == 0


def test_a_hopeless_line_refuses_at_once():
    answers = Model(throughput=150).run(2, 30)
    assert {each.waited for each in answers if each.refusal == "line"} == {0}


@SCHEDULERS
def test_a_client_that_floods_causes_no_refusal_of_another(earliest_first):
    model, flood, others = Model(earliest_first=earliest_first), [], []
    for _ in range(25):
        flood += [model.ask(caller=1) for _ in range(1000 - model.gate.waiting)]
        others += model.run(0.3, 1)
    assert not any(each.refusal for each in others)
    assert any(each.refusal for each in flood) and dry_share(flood + others) < 0.01


def test_a_burst_starts_in_waves_that_grow_with_the_replicas():
    for replicas in (1, 2):
        gate = Gate(5, lambda replicas=replicas: replicas)
        tickets = [Ticket(caller) for caller in range(100)]
        assert sum(bool(gate.arrive(each, 0)) for each in tickets) == 24 * replicas
        assert not gate.advance(0.1)
        gate.hear(tickets[0], 5, 0.1)
        assert [each.ticket for each in gate.advance(0.2)] == [tickets[24 * replicas]]
        # Those that never make a sound stop counting.
        assert len(gate.advance(1.1)) == 24 * replicas - 1


def test_waiters_go_by_priority_and_then_take_turns():
    gate, late = closed_gate()
    tickets = [Ticket(1), Ticket(1), Ticket(1), Ticket(2), Ticket(3, HIGH)]
    assert not any(gate.arrive(each, 1) for each in tickets)
    gate.leave(tickets[1])
    gate.leave(late)
    assert [tickets.index(each.ticket) for each in gate.advance(1)] == [4, 0, 3, 2]


def test_low_priority_and_live_turns_pass_a_closed_gate():
    gate, _ = closed_gate(max_wait=0)
    assert gate.arrive(Ticket(1), 1).refusal == "timeout"
    assert gate.arrive(Ticket(2, LOW), 1).refusal == ""
    assert gate.arrive(Ticket(3, is_turn=True), 1).refusal == ""


@pytest.mark.parametrize("ticket", [{"priority": LOW}, {"is_held": lambda: True}])
def test_a_stream_that_is_late_by_its_own_choice_closes_nothing(ticket):
    gate, _ = closed_gate(**ticket)
    assert gate.arrive(Ticket(1), 1) and gate.spare(1) == 1


def test_a_stream_that_is_stuck_or_complete_closes_nothing():
    gate, _ = closed_gate()
    assert gate.arrive(Ticket(1), 10)
    gate, late = closed_gate()
    assert gate.spare(1) == 0
    gate.hear(late, None, 1)
    assert gate.arrive(Ticket(1), 1)


def test_live_turns_that_stay_late_stop_new_sessions():
    gate, late = closed_gate(is_turn=True)
    refusing = []
    for now in (1, 1.5, 2, 2.5):
        gate.hear(late, 0.01, now)
        refusing.append(gate.is_refusing(now))
    assert refusing == [False, False, True, True]
    gate.leave(late)
    assert not gate.is_refusing(2.5)
