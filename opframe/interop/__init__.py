"""Models from other frameworks, and opframe inside them."""
