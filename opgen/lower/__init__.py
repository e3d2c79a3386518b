"""From placed kernels to the typed kernel IR and the plan that launches them."""
