"""See inside a model while it trains, and find where it broke."""

from mxtrain.monitor.checks import CHECKS
from mxtrain.monitor.monitor import Monitor
from mxtrain.monitor.records import Finding, Record, Stats, table

__all__ = ["CHECKS", "Finding", "Monitor", "Record", "Stats", "table"]
