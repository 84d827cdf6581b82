"""The ways in which a net is computed. Each is imported only when it is chosen."""
