"""GridSample and its gradients."""
