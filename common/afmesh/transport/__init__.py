"""How frames travel between attention and FFN workers."""
