"""Who may connect: this user on this machine, and holders of the key beyond it."""
