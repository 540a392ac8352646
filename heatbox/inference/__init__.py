"""Prediction without Lightning."""
