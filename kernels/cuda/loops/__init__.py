"""The code generator that runs every loop on CUDA. `planning` is the way in."""
