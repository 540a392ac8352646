"""Argument parsing for each command. These modules import large libraries lazily."""
