"""Work that the engine hands to processes without a GPU."""
