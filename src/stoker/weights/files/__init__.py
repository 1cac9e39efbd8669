"""Finding weight files, and reading each format."""
