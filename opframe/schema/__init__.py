"""This package reads an op's declaration from YAML, checks calls against it, and infers their outputs' types."""
