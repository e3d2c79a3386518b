"""Jinja templates, device helpers and the simulator: the text that kernels are made from."""
