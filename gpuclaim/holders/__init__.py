"""Placeholder contexts, which show other tools that a GPU is taken."""
