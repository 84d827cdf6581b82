"""The way out to PyTorch: a module in memory, or source files. Only `export` may be imported without PyTorch."""
