"""Convolution and its gradients, channels last: direct, Winograd and depthwise."""
