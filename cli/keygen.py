"""The `rollcast keygen` command: makes the key that machines share."""

from argparse import Namespace

from rollcast.proto.keys import key_path, load_key, make_key


def run(_arguments: Namespace) -> int:
    path = key_path()
    made = make_key(path)
    load_key()  # to report an existing key that is damaged
    print(f"Made the key {path}" if made else f"Kept the key that was already at {path}")
    print("Machines that share this folder are ready. Copy the file to the same place on others.")
    return 0
