"""The CPU: NumPy for small graphs and as the reference, LLVM for fused kernels."""
