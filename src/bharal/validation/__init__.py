"""Deciding which columns and rows of a table a model is fitted on."""
