"""Messages, their codec, spaces on the wire, and sockets."""
