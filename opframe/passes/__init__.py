"""Rewrites of a net at concrete types, one a file. Each gives a net that computes the same."""
