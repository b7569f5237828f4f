"""Writes a page of plots and tables as one HTML file, which needs no script and no other file."""
