"""Running ops: kernels, devices, plans and their memory."""
