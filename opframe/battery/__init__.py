"""The test battery that a schema implies."""
