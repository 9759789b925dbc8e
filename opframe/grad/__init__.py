"""Deriving backward ops, and checking them by finite differences."""
