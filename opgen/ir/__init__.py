"""The graph and the plan as plain data, with their printers, verifier and NumPy evaluator."""
