"""Each version of the weights goes once to a server's ranks, and once to a machine's guests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
from processes import until

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import Connection
from rollcast.proto.network.neighbours import meet_neighbours
from rollcast.proto.network.shared_weights import WeightCache, WeightOffers
from rollcast.proto.sockets import Listener


def credit(version):
    arrays = {"weights.parameters": np.full(3, version), "history": np.zeros(1)}
    return Message("credit", {"version": version}, arrays)


def test_each_rank_gets_its_messages_whole_and_in_order_whatever_the_timing():
    rng = np.random.default_rng(0)
    cache = WeightCache()
    offers = {peer: WeightOffers() for peer in (b"a", b"b", b"c")}
    sent = [x for version in range(4) for x in (credit(version), Message("ping"))]
    links = {peer: [offers[peer].offer(x) for x in sent] for peer in offers}
    received = {peer: [] for peer in offers}
    copies = 0
    while busy := [peer for peer in links if links[peer]]:
        sender = busy[rng.integers(len(busy))]
        cache.receive(sender, links[sender].pop(0))
        for peer, message in cache.take():
            if message.kind != "offered":
                received[peer].append(message)
            elif weights := offers[peer].answer(message):
                links[peer].append(weights)
                copies += 1
    assert copies == 4
    for messages in received.values():
        np.testing.assert_equal([x.arrays for x in messages], [x.arrays for x in sent])


def test_another_rank_is_asked_when_the_first_is_lost():
    cache = WeightCache()
    for peer in (b"a", b"b"):
        cache.receive(peer, WeightOffers().offer(credit(0)))
    assert [peer for peer, _ in cache.take()] == [b"a"]
    cache.forget(b"a")
    assert list(cache.take()) == [(b"b", Message("offered", {"wanted": True}))]


def test_guests_on_one_machine_are_sent_one_copy_until_their_lender_leaves(tmp_path):
    with ExitStack() as stack:
        rank = stack.enter_context(closing(Listener(Address(path=str(tmp_path / "rank")))))
        links = [stack.enter_context(closing(Connection(rank.address))) for _ in range(2)]
        lender, borrower = (
            stack.enter_context(closing(meet_neighbours(link, str(tmp_path)))) for link in links
        )

        def heard(link):
            link.send(Message("ready"))
            return until(lambda: [x.check() for x in links] and rank.receive(), 20)

        first, second = (heard(link).peer for link in links)
        offers = WeightOffers()
        pool = stack.enter_context(ThreadPoolExecutor(1))
        for version, is_lent in enumerate([True, True, False]):
            rank.send(second, offers.offer(credit(version)))
            rank.send(second, Message("ping"))
            borrowed = pool.submit(until, borrower.receive, 20)
            if is_lent:
                rank.send(first, credit(version))
                until(lender.receive, 20)
            else:
                lender.close()
            weights = offers.answer(until(rank.receive, 20).message)
            assert (weights is None) == is_lent
            if weights:
                rank.send(second, weights)
            np.testing.assert_equal(borrowed.result(20).arrays, credit(version).arrays)
            assert until(borrower.receive, 20).kind == "ping"
