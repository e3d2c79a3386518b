"""From graphs to kernels with a placement, and the library calls between them. networkx lives here."""
