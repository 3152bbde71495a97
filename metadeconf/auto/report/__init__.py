"""Puts the results of a fit into words, for the terminal and for a page."""
