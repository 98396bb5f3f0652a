"""A policy as a file that needs nothing of minirl: its graph, its formats, and its check."""
