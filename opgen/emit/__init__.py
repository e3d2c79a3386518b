"""Prints the kernel IR as CUDA, and plans as C launchers. It decides nothing. Jinja lives here."""
