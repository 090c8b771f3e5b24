"""What depends on where Rollcast is installed, and on the machine that runs it."""
