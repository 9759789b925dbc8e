"""The loop IR: what a pointwise or indexed rule computes, as data that can be differentiated, run and compiled."""
