"""What CPU kernels are written with: tasks, vectors, the thread pool and the compile cache."""
