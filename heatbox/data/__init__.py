"""Dataset catalogs, annotation parsers, splitting and batch loading."""
