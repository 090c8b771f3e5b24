"""The environments and the preprocessing that ship with Rollcast."""
