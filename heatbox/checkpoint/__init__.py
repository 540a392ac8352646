"""The checkpoint format, its migrations, and loading networks from it."""
