"""GridSample and its gradients.

The grid's points are taken in blocks. `points` turns a block into tables of *taps*, which are the pixels that each
point interpolates between, with their weights. `blocks` applies the tables to all channels, and `planners` joins both.
"""
