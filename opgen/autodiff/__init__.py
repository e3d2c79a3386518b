"""From a graph to the graphs of its derivatives. SymPy lives here."""
