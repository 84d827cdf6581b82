"""The training loop and what goes with it. It uses the Session's public calls only."""
