"""Runs analyses and writes their results."""
