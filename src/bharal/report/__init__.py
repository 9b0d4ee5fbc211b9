"""Plots, and the HTML page that `--report` writes."""
