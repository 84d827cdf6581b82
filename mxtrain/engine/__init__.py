"""Binding graphs to arrays and running them: `bind`, and the Session with its parts."""
