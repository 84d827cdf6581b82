"""Reading and rewriting MXNet graphs. Nothing here runs a model."""
