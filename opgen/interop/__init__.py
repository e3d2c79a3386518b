"""One adapter for each array library, imported on first sight of its arrays."""
