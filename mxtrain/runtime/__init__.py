"""Making MXNet import, threads, contexts and CUDA. Importing this package imports nothing."""
