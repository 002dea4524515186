"""Models: what happens, and what it pays."""
