"""Numba kernels, by device. Installed as `opframe_kernels`; nothing here is public."""
