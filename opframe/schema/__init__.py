"""What an op is: its declaration, read from YAML, and the shapes that follow from it."""
