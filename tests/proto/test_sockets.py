"""The limits and the threads of the ZeroMQ context."""

import os
import resource
import sys
from contextlib import ExitStack, closing

import pytest
from processes import until

from rollcast.proto.addresses import Address
from rollcast.proto.codec import Message
from rollcast.proto.connection import Connection
from rollcast.proto.sockets import Listener
from rollcast.runtime.machine import room_for_files


@pytest.mark.slow
def test_one_process_can_connect_to_hundreds_of_groups():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        stack.enter_context(room_for_files(2000))
        listener = stack.enter_context(closing(Listener(Address("127.0.0.1"))))
        many = [stack.enter_context(closing(Connection(listener.address))) for _ in range(400)]
        many[-1].send(Message("hello"))
        assert until(lambda: many[-1].check() or listener.receive()).message.kind == "hello"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
def test_only_zeromqs_threads_are_batch_scheduled(shell):
    code = (
        "import os, zmq; from rollcast.proto.sockets import new_socket; s = new_socket(zmq.PAIR);"
        "print(*(os.sched_getscheduler(int(t)) for t in [0, *os.listdir('/proc/self/task')]))"
    )
    main_thread, *all_threads = map(int, shell.run(sys.executable, "-c", code).split())
    assert main_thread == os.SCHED_OTHER and os.SCHED_BATCH in all_threads
