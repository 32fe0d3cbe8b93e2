"""Prices tokens, from the user's price file or from the public price list."""
