"""Writes what a request demands of its output as one grammar, in llguidance's Lark syntax."""
