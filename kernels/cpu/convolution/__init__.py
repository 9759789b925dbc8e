"""Float convolution and its two gradients, on channels-last (NHWC) images.

    direct.py, gradients.py   any layer, as a matrix product
    winograd.py               3 x 3 layers of stride 1, where a cost model favours it
    depthwise.py              layers with one channel in each group
    narrow.py                 groups of a few channels, and the gradients of a first layer

A *tap* is one position of the kernel, so a 3 x 3 kernel has 9. A *window* is the pixels that one output is made from.
Where the channels do not fill a last vector, it is *moved back* to end on the last channel, and repeats some.
"""
