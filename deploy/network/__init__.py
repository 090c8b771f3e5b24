"""Where acting goes over a slow link, and the tunnel to it."""
