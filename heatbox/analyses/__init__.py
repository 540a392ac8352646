"""Analyses of trained models. Each takes `ModelInputs` or `RunInputs`."""
