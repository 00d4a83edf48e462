"""Runs graphs on backends, and keeps the history that gradients are taken from."""
