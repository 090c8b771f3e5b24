"""Access control: only this user may connect locally, and only holders of the key remotely."""
