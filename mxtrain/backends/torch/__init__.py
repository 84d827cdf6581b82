"""The PyTorch backend. Importing this package, or its `registry`, does not import PyTorch."""
