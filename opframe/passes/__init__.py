"""Rewrites of a net, one to a file. Each gives a net that computes the same; `pipeline` has their order."""
