"""The op library, written in the public vocabulary only."""
