"""Model families as data, their weights, and the blocks that run them."""
