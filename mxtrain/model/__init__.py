"""A net with its parameters, and what a runner does with it."""
