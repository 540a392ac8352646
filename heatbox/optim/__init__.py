"""Optimizers, schedulers and closed-form solvers."""
