"""What every device does to a loop before it generates code: cutting it into stages that fill arrays."""
