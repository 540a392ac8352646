"""Parsers of annotation formats."""
