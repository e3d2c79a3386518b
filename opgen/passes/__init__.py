"""Graph to graph: the rewrites that `opgen.compiler` runs between differentiation and scheduling."""
