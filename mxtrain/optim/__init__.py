"""Optimizers, learning-rate schedules, and the Updater that holds their state."""
