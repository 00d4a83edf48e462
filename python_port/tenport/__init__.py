"""Tenport's server: tensors on the CPU and on GPUs, behind a msgpack port."""

__version__ = "0.1.0"
