"""Turns a graph into a plan: fused kernels and library calls, with a place for every value.

Every pass is a pure function. What differs between devices comes in as a `Target`.
"""
