"""What this processor means for oneDNN's kernels."""

from __future__ import annotations

import functools
from pathlib import Path

from mxnet.runtime import Features


@functools.cache
def vector_width() -> int:
    """The number of channels in a block of oneDNN's vectorised kernels, or 0 where it has none that we know."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return 0
    if not Features().is_enabled("MKLDNN"):
        return 0
    return 16 if "avx512f" in flags else 8 if "avx2" in flags else 0
