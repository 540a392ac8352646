"""Builds and runs the Trainer for `fit`, `validate` and `test`."""
