"""`python -m mxtrain` is the `mxtrain` command."""

import sys

from mxtrain.cli import main

if __name__ == "__main__":
    sys.exit(main())
