"""One pytest test for each op and property."""
