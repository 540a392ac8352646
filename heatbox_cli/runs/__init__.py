"""Run directories, and reports on them."""
