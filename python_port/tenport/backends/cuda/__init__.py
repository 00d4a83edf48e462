"""NVIDIA GPUs: generated kernels, cuBLASLt and cuDNN, replayed as CUDA Graphs."""
