"""The CUDA device and its kernels."""
