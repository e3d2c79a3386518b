"""One adapter per array library, each imported on first sight of its arrays."""
