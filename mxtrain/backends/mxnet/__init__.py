"""The default backend: a graph on cached MXNet executors."""
