"""Change a file's metadata and assets, and write its assets out."""
