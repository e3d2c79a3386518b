"""The specs as they were when this package was generated."""
