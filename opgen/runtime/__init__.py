"""Binding arguments, caching, and running plans on the three back ends."""
