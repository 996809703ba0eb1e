"""Starting processes, ending them, and calling functions in them."""
