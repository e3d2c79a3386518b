"""What `Op.specialize`, `og.check` and the command line are built from. Nothing here is public."""
