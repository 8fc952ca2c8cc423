"""A whole mesh on this host."""
