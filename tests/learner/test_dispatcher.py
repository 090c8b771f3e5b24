"""What a rank tells its actors, and how it meets their failures, with no socket or clock."""

import itertools

import numpy as np
import pytest

from rollcast.actors.job import Job
from rollcast.actors.messages import Carry, Credit, RolloutResult, RolloutStats
from rollcast.agents.common.rollout import STEP_ARRAYS, Rollout
from rollcast.learner.credits import Ledger
from rollcast.learner.dispatcher import Dispatcher
from rollcast.learner.events import FaultDeduplicator
from rollcast.learner.membership.join_handler import JoinHandler
from rollcast.learner.membership.outages import Outages
from rollcast.proto.codec import Message
from rollcast.proto.sockets import Request
from rollcast.runtime.lifeline import START_UP_S
from rollcast.runtime.release import VERSION, release

OWN = b"own"
GUEST = b"guest"
STEP_TIMEOUT_S = 10
OUTAGE_TIMEOUT_S = 5
REQUEST_ID = 7
ACTORS = {0: ["first", "first:tcp"], 5: ["second", "second:tcp"]}


class Rank:
    """A dispatcher for groups 0 and 1 with one actor of its own, and a clock that tests move.

    It keeps no histories, so every fault cuts episodes.
    """

    def __init__(self, servers=("a", "b"), lag=1, other_ranks=()):
        job = Job(
            run="run",
            seed=0,
            agent={},
            description={},
            count=2,
            group_size=1,
            servers=servers,
            connect_timeout_s=1,
            step_timeout_s=STEP_TIMEOUT_S,
        )
        self.now = 100
        self.servers_heard = {}
        outages = Outages(dict(enumerate(servers[:2])), self.servers_heard, OUTAGE_TIMEOUT_S)
        join_handler = JoinHandler(
            job, [f"{server}:tcp" for server in servers], other_ranks, ACTORS
        )
        self.dispatcher = Dispatcher(Ledger([0, 1], lag), outages, join_handler, itertools.count(1))
        self.dispatcher.actor_started(0, "token", self.now)
        self.publish()

    def publish(self):
        self.dispatcher.publish({"parameters": np.array([self.dispatcher.version + 1])})

    def learn(self):
        """Take a round and publish the next version. Return the groups of the round's rollouts."""
        assert self.dispatcher.ledger.ready
        groups = [result.group for result in self.dispatcher.ledger.take()]
        self.publish()
        return groups

    def hear(self, peer, kind, arrays=None, **fields):
        message = Message(kind, fields | {"id": REQUEST_ID}, arrays or {})
        return self.dispatcher.receive(Request(peer, message), self.now)

    def issue(self):
        """Return the messages with credits that are due, by group."""
        due = self.dispatcher.issue_credits(self.now)
        return {sent.message.fields["group"]: sent for sent in due}

    def collect(self, *credits):
        """Answer each credit with a rollout, as its actor would."""
        nothing = np.zeros(1)
        for sent in credits:
            credit = credit_in(sent)
            rollout = Rollout(
                group=credit.group,
                version=credit.version,
                frames=(nothing,),
                final_frames=(nothing,),
                recorded={},
                **dict.fromkeys(STEP_ARRAYS, nothing),
            )
            carry = Carry(credit.index + 1, (nothing,), nothing, {})
            result = RolloutResult(
                credit.group, credit.epoch, credit.index, rollout, carry, RolloutStats()
            )
            message = result.to_message()
            self.hear(sent.peer, message.kind, message.arrays, **message.fields)

    def check(self, exited=None):
        return self.dispatcher.check_actors(exited or {}, self.now)

    def check_servers(self, restarted=None):
        self.dispatcher.check_servers(restarted or {}, self.now)

    def events(self):
        return [(event.kind, event.text) for event in self.dispatcher.take_events()]


def joined(**settings):
    rank = Rank(**settings)
    rank.hear(OWN, "join", token="token")
    return rank


def with_guest():
    rank = joined()
    rank.hear(GUEST, "ready", host="far")
    assert rank.events() == [("news", "Actor 1 on far has joined.")]
    return rank


def credit_in(sent):
    return Credit.from_message(sent.message)


def weights_in(sent):
    """Return the version of the weights that a credit carries, or None if it carries none."""
    parameters = sent.message.arrays.get("weights.parameters")
    return None if parameters is None else parameters.item()


def peers_of(credits):
    return {group: sent.peer for group, sent in credits.items()}


def kinds_of(messages):
    return [(sent.peer, sent.message.kind) for sent in messages]


def test_an_actor_gets_its_job_and_credits_once_it_joins_with_its_token():
    rank = Rank()
    rank.hear(b"other", "join", token="wrong")
    rank.hear(b"another", "join")
    assert not rank.issue()
    assert rank.dispatcher.actor_status() == [{"name": "Actor 0", "state": "starting", "groups": 2}]

    reply = rank.hear(OWN, "join", token="token")
    assert (reply.peer, reply.message.kind, reply.request_id) == (OWN, "job", REQUEST_ID)
    assert peers_of(rank.issue()) == {0: OWN, 1: OWN}
    assert not rank.issue()
    assert rank.dispatcher.actor_status()[0]["state"] == "collecting"


def test_each_version_of_the_weights_goes_to_an_actor_once():
    rank = joined(lag=1)
    first = rank.issue()
    rank.collect(*first.values())
    second = rank.issue()  # a lag of 1 lets version 0 collect the second round too
    rank.collect(*second.values())
    assert not rank.issue()
    assert rank.learn() == [0, 1]
    third = rank.issue()
    sent = [*first.values(), *second.values(), *third.values()]
    assert [credit_in(each).version for each in sent] == [0, 0, 0, 0, 1, 1]
    assert [weights_in(each) for each in sent] == [0, None, None, None, 1, None]


def test_a_guest_that_borrows_is_sent_no_weights_until_it_wants_them():
    rank = joined(lag=0)
    rank.hear(GUEST, "ready", host="far", borrows=True)
    for version, wanted in enumerate([False, True]):
        credits = rank.issue()
        assert (credits[0].peer, weights_in(credits[0])) == (GUEST, None)
        answer = rank.hear(GUEST, "offered", wanted=wanted)
        assert (answer and weights_in(answer)) == (version if wanted else None)
        rank.collect(*credits.values())
        rank.learn()
    assert weights_in(rank.issue()[0]) == 2


def test_a_late_credit_carries_its_own_version_and_not_the_latest():
    rank = joined(lag=1)
    rank.collect(*rank.issue().values())
    rank.learn()
    rank.hear(GUEST, "ready", host="far")
    assert weights_in(rank.issue()[0]) == 0


def test_a_fault_is_reported_and_its_rollout_is_asked_for_again_in_a_new_epoch():
    rank = joined()
    rank.issue()
    rank.hear(OWN, "fault", group=1, epoch=0, index=0, cause="It fell over.", link="")
    assert rank.events() == [("fault", "Group 1 failed: It fell over.")]
    assert [credit_in(sent) for sent in rank.issue().values()] == [
        Credit(1, 1, 0, 0, None, reset_epoch=1)
    ]


def test_a_fatal_error_in_an_actor_ends_the_run():
    rank = joined()
    rank.hear(OWN, "fatal", cause="There is no device.")
    assert rank.events() == [("fatal", "There is no device.")]


def test_a_silent_actor_is_replaced_but_one_that_sends_heartbeats_is_not():
    rank = joined()
    rank.issue()
    timeout_s = 2 * STEP_TIMEOUT_S + START_UP_S  # a step for each of its two groups
    rank.now += timeout_s
    assert not rank.check().to_replace
    rank.hear(OWN, "alive")
    rank.now += timeout_s
    assert not rank.check().to_replace
    rank.now += 1
    assert rank.check().to_replace == [0]
    assert rank.events() == [("fault", f"Actor 0 was silent for {timeout_s + 1:.0f} s.")]


def test_an_actor_that_never_joins_is_replaced():
    rank = Rank()
    rank.now += STEP_TIMEOUT_S + START_UP_S + 1
    assert rank.check().to_replace == [0]


def test_time_spent_waiting_for_the_learner_is_not_silence():
    rank = joined(lag=0)
    rank.collect(*rank.issue().values())
    rank.now += 10_000
    assert not rank.check().to_replace
    rank.learn()
    assert rank.issue()
    assert not rank.check().to_replace


@pytest.mark.parametrize(
    ("servers", "idle_group_is_reset"), [(("a", "b"), False), ((), True)], ids=["served", "inline"]
)
def test_a_dead_actor_is_replaced_and_loses_only_the_groups_it_held(servers, idle_group_is_reset):
    rank = joined(servers=servers)
    rank.collect(rank.issue()[0])  # group 0 is now between rollouts, and group 1 is in one
    assert rank.check(exited={0: "It was killed."}).to_replace == [0]
    assert rank.events() == [("fault", "It was killed.")]

    rank.dispatcher.actor_started(0, "new token", rank.now)
    assert rank.hear(OWN, "alive").message.kind == "rejoin"
    rank.hear(OWN, "join", token="token")
    assert not rank.issue()
    rank.hear(b"new", "join", token="new token")
    credits = rank.issue()
    assert peers_of(credits) == {0: b"new", 1: b"new"}
    assert weights_in(credits[0]) == 0
    idle = credit_in(credits[0])
    assert (idle.index, idle.epoch) == (1, 1 if idle_group_is_reset else 0)
    assert (idle.carry is None) == idle_group_is_reset
    assert credit_in(credits[1]) == Credit(1, 1, 0, 0, None, reset_epoch=1)


def test_inline_groups_stay_in_their_actors_where_a_guest_steps_them():
    rank = joined(servers=())
    rank.dispatcher.actor_started(5, "other", rank.now)
    rank.hear(b"second", "join", token="other")
    assert rank.hear(GUEST, "join").message.fields["job"]["servers"] == ["first", "second"]
    outside = rank.hear(GUEST, "join", outside=True).message.fields
    assert sorted(outside["needs"]) == outside["job"]["servers"] == ["first:tcp", "second:tcp"]
    rank.hear(GUEST, "ready", host="far")
    assert peers_of(rank.issue()) == {0: GUEST, 1: b"second"}


def test_an_actor_that_dies_under_a_guests_rollout_is_one_incident_and_one_new_credit():
    rank = joined(servers=())
    rank.hear(GUEST, "ready", host="far")
    rank.issue()
    rank.events()
    rank.check(exited={0: "It was killed."})
    assert not rank.issue()  # the guest still holds its credit
    rank.hear(GUEST, "fault", group=0, epoch=0, index=0, cause="Lost.", link="lost")
    assert credit_in(rank.issue()[0]) == Credit(0, 1, 0, 0, None, reset_epoch=1)
    deduplicator = FaultDeduplicator(window=3)
    assert [deduplicator.is_new(x, 0) for x in rank.dispatcher.take_events()] == [True, False]


def test_guests_are_directed_to_each_rank_in_turn():
    rank = joined(other_ranks=["second", "third"])
    replies = [rank.hear(GUEST, "enquire", release=release()) for _ in range(4)]
    assert [reply.message.fields["address"] for reply in replies] == [None, "second", "third", None]


def test_a_guest_from_outside_is_given_addresses_that_it_can_reach():
    fields = joined().hear(GUEST, "join", outside=True).message.fields
    assert fields["job"]["servers"] == sorted(fields["needs"]) == ["a:tcp", "b:tcp"]


@pytest.mark.parametrize(
    ("servers", "kind", "fields", "code"),
    [
        (("a", "b"), "enquire", {"release": f"{VERSION}+another.build"}, "release"),
        (("a", "b"), "hello", {}, "bad_request"),
        (("a", "b"), "ready", {}, "bad_request"),
    ],
)
def test_a_request_that_cannot_be_met_gets_an_error(servers, kind, fields, code):
    rank = joined(servers=servers)
    reply = rank.hear(GUEST, kind, **fields)
    assert (reply.message.kind, reply.request_id) == ("error", REQUEST_ID)
    assert reply.message.fields["code"] == code
    assert not rank.dispatcher.has_guests


def test_a_guest_takes_the_first_group_and_is_told_when_the_run_ends():
    rank = with_guest()
    credits = rank.issue()
    assert peers_of(credits) == {0: GUEST, 1: OWN}
    assert [weights_in(sent) for sent in credits.values()] == [0, 0]
    rank.collect(*credits.values())
    assert rank.dispatcher.collected_by == {0: 1, 1: 0}
    assert kinds_of(rank.dispatcher.goodbyes()) == [(OWN, "bye"), (GUEST, "bye")]


def test_a_guest_that_leaves_finishes_its_rollout_and_costs_nothing():
    rank = with_guest()
    credits = rank.issue()
    rank.hear(GUEST, "leave")
    assert rank.dispatcher.actor_status()[1]["state"] == "leaving"
    assert kinds_of(rank.check().to_send) == [(GUEST, "ping")]

    rank.collect(credits[0])
    handed_back = rank.issue()[0]
    assert (handed_back.peer, credit_in(handed_back).epoch) == (OWN, 0)
    assert kinds_of(rank.check().to_send) == [(GUEST, "bye")]
    rank.dispatcher.send_failed(GUEST)  # it need not stay for its goodbye
    assert rank.events() == [("news", "Actor 1 on far has left.")]
    assert not rank.dispatcher.has_guests


def test_a_guest_that_a_ping_cannot_reach_is_dropped_and_its_late_rollout_is_ignored():
    rank = with_guest()
    credits = rank.issue()
    (ping,) = rank.check().to_send
    rank.dispatcher.send_failed(ping.peer)
    assert rank.events() == [("fault", "Actor 1 on far died, or the link to it was cut.")]
    again = rank.issue()[0]
    assert (again.peer, credit_in(again)) == (OWN, Credit(0, 1, 0, 0, None, reset_epoch=1))
    rank.collect(*credits.values())
    assert not rank.dispatcher.ledger.ready


def test_a_silent_guest_is_dropped_and_not_replaced():
    rank = with_guest()
    rank.collect(rank.issue()[1])
    rank.now += STEP_TIMEOUT_S + START_UP_S + 1
    assert rank.check() == ([], [])
    assert not rank.dispatcher.has_guests


def test_a_guest_that_alone_cannot_reach_a_server_is_dropped_without_an_outage():
    rank = with_guest()
    rank.issue()
    rank.servers_heard["a"] = rank.now - 1
    reply = rank.hear(
        GUEST, "fault", group=0, epoch=0, index=0, cause="No answer.", link="unreachable"
    )
    assert kinds_of([reply]) == [(GUEST, "rejoin")]
    text = "Actor 1 on far cannot reach an env server that its rank can."
    assert rank.events() == [("fault", text)]
    assert peers_of(rank.issue()) == {0: OWN}
    assert not rank.dispatcher.ledger.free


def test_a_guest_stays_if_its_rank_cannot_reach_the_server_either():
    rank = with_guest()
    rank.issue()
    rank.servers_heard["a"] = rank.now - 10
    assert (
        rank.hear(GUEST, "fault", group=0, epoch=0, index=0, cause="No answer.", link="unreachable")
        is None
    )
    assert rank.dispatcher.has_guests
    assert not rank.issue()


def test_rounds_go_on_without_a_server_until_it_answers_again():
    rank = joined()
    credits = rank.issue()
    rank.hear(OWN, "fault", group=1, epoch=0, index=0, cause="No answer.", link="unreachable")
    rank.check_servers()
    assert rank.events() == [
        ("fault", "Group 1 failed: No answer."),
        ("news", "Going on without group 1 until b answers."),
    ]
    assert rank.hear(GUEST, "join").message.fields["needs"] == ["a"]
    rank.collect(credits[0])
    rank.collect(*rank.issue().values())
    assert rank.learn() == [0, 0]

    rank.now += 1000
    rank.check_servers()
    assert not rank.events()
    rank.servers_heard["b"] = rank.now
    rank.check_servers()
    assert rank.events() == [("news", "Group 1 is back.")]
    assert credit_in(rank.issue()[1]) == Credit(1, 1, 0, 1, None, reset_epoch=1)


def test_a_servers_death_and_the_lost_connection_both_name_the_server():
    rank = joined()
    rank.issue()
    rank.hear(OWN, "fault", group=0, epoch=0, index=0, cause="Lost.", link="lost")
    rank.check_servers(restarted={"a": "It was killed."})
    assert rank.dispatcher.take_events() == [
        ("Group 0 failed: Lost.", "fault", "a", "lost 0", False, 1),
        ("It was killed.", "fault", "a", "ended", False, 1),
    ]
    assert list(rank.issue()) == [0]


@pytest.mark.parametrize(
    ("servers", "advice"),
    [
        (("a", "b"), ""),
        (
            ("a", "a", "b"),
            " One rank had no group on another server: lower environment.group_size.",
        ),
    ],
)
def test_the_run_ends_once_no_group_has_been_reachable_for_the_time_out(servers, advice):
    rank = joined(servers=servers)
    for group in rank.issue():
        rank.hear(
            OWN, "fault", group=group, epoch=0, index=0, cause="No answer.", link="unreachable"
        )
    assert [kind for kind, _ in rank.events()].count("fault") == 2
    rank.now += OUTAGE_TIMEOUT_S
    rank.check_servers()
    assert not rank.events()
    rank.now += 1
    rank.check_servers()
    assert rank.events() == [("fatal", f"Nothing is left to collect from. No answer.{advice}")]


def test_a_rank_with_one_server_waits_for_it_in_lockstep_until_the_time_out():
    rank = joined(servers=("a", "a"))
    rank.collect(rank.issue()[0])
    rank.hear(OWN, "fault", group=1, epoch=0, index=0, cause="No answer.", link="unreachable")
    assert rank.events() == [("fault", "Group 1 failed: No answer.")]
    assert not rank.dispatcher.ledger.free
    rank.now += OUTAGE_TIMEOUT_S + 1
    rank.check_servers()
    assert [kind for kind, _ in rank.events()] == ["fatal"]


def test_a_server_that_is_lost_with_its_resident_is_one_incident():
    rank = joined()
    rank.hear(GUEST, "ready", host="far", beside="a")
    rank.issue()
    rank.dispatcher.send_failed(GUEST)
    credit = credit_in(rank.issue()[0])
    ids = {"group": 0, "epoch": credit.epoch, "index": credit.index}
    rank.hear(OWN, "fault", cause="No answer.", link="unreachable", **ids)
    faults = [event for event in rank.dispatcher.take_events() if event.kind == "fault"]
    deduplicator = FaultDeduplicator(window=3)
    assert [deduplicator.is_new(fault, 0) for fault in faults] == [True, False]
