"""Catalogs of benchmark datasets and of custom dataset directories."""
