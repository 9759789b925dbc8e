"""The 8-bit ops, with exact int32 sums."""
