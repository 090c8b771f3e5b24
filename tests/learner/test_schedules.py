"""The dispatcher and the ledger under random schedules of faults, delays and repeated messages.

An environment here is one number, which depends on its seeds and on every action since. So a round
is right only if each group got there by just the same way as in an unbroken run.
"""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from rollcast.actors.history import Played, Record
from rollcast.actors.messages import Carry, Credit, RolloutResult, RolloutStats
from rollcast.agents.common.rollout import STEP_ARRAYS, Rollout
from rollcast.learner.credits import Ledger
from rollcast.learner.dispatcher import Dispatcher
from rollcast.learner.membership.outages import Outages
from rollcast.proto.codec import Message
from rollcast.proto.sockets import Request

GROUPS = 0, 1, 2
ROUNDS = 5
RECOVERY_STEPS = 3


def mixed(*numbers):
    return hash(numbers) % 2**31


class Actor:
    def __init__(self, number, peer):
        self.number = number
        self.peer = peer
        self.credits = []
        self.weights = {}
        self.envs = {}

    def take(self, message):
        credit = Credit.from_message(message)
        if "weights.parameters" in message.arrays:
            self.weights[credit.version] = message.arrays["weights.parameters"].item()
        self.credits.append(credit)

    def recover(self, credit):
        history = credit.history
        env = int(history.snapshot or mixed(*history.seeds))
        for played in history.played:
            env = mixed(env, played.actions[0].item())
            assert env == played.checksum
        assert len(history.played) <= RECOVERY_STEPS
        self.envs[credit.group, credit.epoch] = env

    def collect(self, credit, takes_snapshot):
        key = credit.group, credit.epoch
        seeds = None if credit.carry else [mixed(*credit.stream_key)]
        env = mixed(*seeds) if seeds else self.envs[key]
        assert seeds or env == credit.carry.seq
        is_due = takes_snapshot or 2 * credit.unsaved_steps >= RECOVERY_STEPS
        snapshot = str(env).encode() if is_due and not seeds else None
        action = mixed(self.weights[credit.version], *credit.stream_key)
        env = self.envs[key] = mixed(env, action)
        seen = np.array([env])
        arrays = dict.fromkeys(STEP_ARRAYS, seen)
        rollout = Rollout(credit.group, credit.version, (), final_frames=(), recorded={}, **arrays)
        record = Record(Played((np.array([action]),), None, env), snapshot)
        carry = Carry(env, (), seen, {})
        numbers = credit.group, credit.epoch, credit.index
        return RolloutResult(*numbers, rollout, carry, RolloutStats(), record, seeds).to_message()


class Run:
    """One rank with two actors, whose environments are inline."""

    def __init__(self, lag, rng):
        self.lag = lag
        self.rng = rng
        self.happened = Counter()
        self._peers = (str(number).encode() for number in itertools.count())
        self.checkpoint = SimpleNamespace(learned=[], positions=None, older=[], inexact="")
        self.resume()

    def resume(self):
        saved = self.checkpoint
        self.learned = list(saved.learned)
        self.in_flight = []
        ledger = Ledger(
            GROUPS,
            self.lag,
            False,
            100 * len(self.learned),
            RECOVERY_STEPS,
            saved.positions,
            len(saved.older),
        )
        ledger.inexact = saved.inexact
        job = SimpleNamespace(step_timeout_s=1)
        joins = SimpleNamespace(job=job, answer=lambda *_: None)
        self.dispatcher = Dispatcher(ledger, Outages({}, {}, 1), joins, itertools.count(2))
        self.actors = {}
        for number in (0, 1):
            self._start(number)
        for weights in saved.older:
            self.dispatcher.publish(weights)
        self._publish()

    def save(self):
        ledger = self.dispatcher.ledger
        self.checkpoint = SimpleNamespace(
            learned=list(self.learned),
            positions=dict(ledger.learned),
            older=self.dispatcher.older_weights(),
            inexact=ledger.inexact,
        )

    def kill(self):
        number = self.rng.randrange(2)
        assert self.dispatcher.check_actors({number: "Killed."}, 0).to_replace == [number]
        self._start(number)

    def act(self, fails=False):
        actor = self.actors[self.rng.randrange(2)]
        if not actor.credits:
            return
        credit = actor.credits.pop(self.rng.randrange(len(actor.credits)))
        about = {"group": credit.group, "epoch": credit.epoch, "index": credit.index}
        if credit.history:
            actor.recover(credit)
            self.happened["recovered"] += 1
            recovered = Message("recovered", about | {"doubt": "", "unknown": ""})
            self.in_flight.append(Request(actor.peer, recovered))
        answer = actor.collect(credit, takes_snapshot=self.rng.random() < 0.2)
        if fails:
            del actor.envs[credit.group, credit.epoch]
            details = {"cause": "It fell over.", "link": "", "step": self.rng.randrange(8)}
            answer = Message("fault", about | details)
        self.in_flight.append(Request(actor.peer, answer))

    def fail(self):
        self.act(fails=True)

    def deliver(self, again=False):
        if self.in_flight:
            request = self.in_flight.pop(self.rng.randrange(len(self.in_flight)))
            self.dispatcher.receive(request, 0)
            self.in_flight += [request] * again

    def repeat(self):
        self.deliver(again=True)

    def learn(self):
        if self.dispatcher.ledger.ready:
            results = self.dispatcher.ledger.take()
            assert tuple(result.group for result in results) == GROUPS
            self.learned.append(tuple(result.rollout.reward.item() for result in results))
            self._publish()

    def play(self, **weights):
        """Return the rounds, and whether the run says that they are exact."""
        weights = {"act": 30, "deliver": 30, "learn": 10} | weights
        for event in self.rng.choices(list(weights), list(weights.values()), k=5000):
            for peer, message, *_ in self.dispatcher.issue_credits(0):
                next(actor for actor in self.actors.values() if actor.peer == peer).take(message)
            getattr(self, event)()
            if len(self.learned) == ROUNDS:
                return self.learned, not self.dispatcher.ledger.inexact
        raise AssertionError("the run has stalled")

    def _start(self, number):
        actor = self.actors[number] = Actor(number, next(self._peers))
        self.dispatcher.actor_started(number, "token" + actor.peer.decode(), 0)
        join = Message("join", {"token": "token" + actor.peer.decode(), "id": 1})
        self.dispatcher.receive(Request(actor.peer, join), 0)

    def _publish(self):
        self.dispatcher.publish({"parameters": np.array([mixed(*self.learned)])})


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_whatever_the_schedule_a_run_is_exact_just_when_it_says_so(lag):
    unbroken, _ = Run(lag, random.Random(0)).play()
    happened = Counter()
    for seed in range(1000):
        run = Run(lag, random.Random(seed))
        learned, is_exact = run.play(fail=3, kill=1, repeat=8, save=4, resume=1)
        assert (learned == unbroken) == is_exact, seed
        happened += run.happened + Counter(exact=is_exact, cut=not is_exact)
    assert happened["exact"] > 800
    assert happened["cut"] > 10
    assert happened["recovered"] > 3000
