"""Relays connections as a given user, as an SSH tunnel does: relay.py UID LISTEN TARGET.

Each address is a port on loopback or a path. It prints the port that it took.
"""

import encodings.idna  # noqa: F401 - the other user may be unable to read Python's library
import os
import select
import socket
import sys
import threading
from contextlib import suppress


def socket_for(address):
    if address.isdigit():
        return socket.socket(), ("127.0.0.1", int(address))
    return socket.socket(socket.AF_UNIX), address


def relay(client, target):
    server, address = socket_for(target)
    with client, server, suppress(OSError):
        server.connect(address)
        while True:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(1 << 16)):
                return
            (server if source is client else client).sendall(data)


os.setuid(int(sys.argv[1]))
listener, address = socket_for(sys.argv[2])
listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
listener.bind(address)
listener.listen()
print(listener.getsockname()[1], flush=True)
while True:
    threading.Thread(target=relay, args=[listener.accept()[0], sys.argv[3]]).start()
