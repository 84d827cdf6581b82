"""The work behind the `mxtrain` command. These modules load without MXNet."""
