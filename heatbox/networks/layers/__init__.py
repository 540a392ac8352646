"""Layers and heads that networks share."""
