"""Other libraries' interfaces, for programs that were written against them."""
