"""Recipes and their overrides."""
