"""The router: the public APIs, text in and out, and the choice of worker."""
