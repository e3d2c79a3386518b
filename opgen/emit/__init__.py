"""From a schedule to CUDA text and its plan, and from those to a package. Jinja lives here."""
