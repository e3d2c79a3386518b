"""`python -m opgen` is the `opgen` command."""

from opgen.cli import main

main()
