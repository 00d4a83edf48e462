"""The protocol on bytes, with no I/O."""
