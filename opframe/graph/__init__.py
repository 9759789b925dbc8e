"""Nets: blobs, the ops between them, and the params that they own."""
