"""A GPU with a fixed throughput behind a Gate, on a fake clock."""

import random
from dataclasses import dataclass, field

from stagemesh_coordinator.admission.audience import Ticket
from stagemesh_coordinator.admission.gate import Gate

TICK = 0.025
FASTEST = 10
MEAN_ANSWER = 12


@dataclass(eq=False)
class Answer:
    ticket: Ticket
    left: float
    first_sound_at: float = 0.0
    runs_out_at: float = 0.0
    # Made, and not yet a whole chunk.
    made: float = 0.0
    waited: float = 0.0
    refusal: str = ""
    ran_dry: bool = False


@dataclass
class Model:
    """`earliest_first` serves the streams with the least slack. Else all share evenly."""

    max_wait: float | None = 1
    earliest_first: bool = False
    throughput: float = 400
    chunk: float = 0.25
    seed: int = 0
    now: float = 0.0
    sound: float = 0.0
    answers: dict = field(default_factory=dict)
    starting: list = field(default_factory=list)
    playing: list = field(default_factory=list)

    def __post_init__(self):
        self.gate, self.random = Gate(self.max_wait), random.Random(self.seed)

    def ask(self, caller=None):
        ticket = Ticket(self.random.getrandbits(64) if caller is None else caller)
        answer = self.answers[ticket] = Answer(ticket, self.random.uniform(4, 20))
        if verdict := self.gate.arrive(ticket, self.now):
            self._follow(verdict)
        return answer

    def run(self, load, seconds, caller=None):
        """Callers who arrive at random, and ask for `load` times the throughput."""
        rate, asked = load * self.throughput / MEAN_ANSWER, []
        end, next_at = self.now + seconds, self.now + self.random.expovariate(rate)
        while self.now < end:
            while next_at <= self.now:
                asked.append(self.ask(caller))
                next_at += self.random.expovariate(rate)
            self._tick()
        return asked

    def _follow(self, verdict):
        answer = self.answers[verdict.ticket]
        answer.waited, answer.refusal = verdict.waited, verdict.refusal
        if not verdict.refusal:
            busy = min(1, len(self.playing) / self.throughput)
            answer.first_sound_at = self.now + 0.1 + 0.3 * busy
            self.starting.append(answer)

    def _tick(self):
        self.now += TICK
        budget = self.throughput * TICK
        for answer in [each for each in self.starting if each.first_sound_at <= self.now]:
            self.starting.remove(answer)
            self.playing.append(answer)
            answer.runs_out_at, answer.made = self.now, self.chunk
            budget -= self.chunk
        share = min(FASTEST * TICK, budget / max(1, len(self.playing)))
        if self.earliest_first:
            self.playing.sort(key=lambda each: each.runs_out_at + each.made)
            share = FASTEST * TICK
        for answer in self.playing:
            answer.made += (given := max(0, min(share, budget)))
            budget -= given
            if answer.made >= min(self.chunk, answer.left):
                self._send(answer)
        self.playing = [each for each in self.playing if each.left > 0]
        if self.gate.waiting:
            for verdict in self.gate.advance(self.now):
                self._follow(verdict)

    def _send(self, answer):
        seconds, answer.made = min(answer.made, answer.left), 0.0
        answer.ran_dry |= answer.runs_out_at < self.now
        answer.runs_out_at = max(answer.runs_out_at, self.now) + seconds
        answer.left -= seconds
        self.sound += seconds
        self.gate.hear(answer.ticket, answer.runs_out_at - self.now, self.now)
        if answer.left <= 0:
            self.gate.leave(answer.ticket)
