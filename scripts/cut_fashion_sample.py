"""Cut the sample that ships in the package: Fashion-MNIST's first 3,000 training and 1,000 test images."""

import argparse
import gzip
import struct
from pathlib import Path

from mxtrain.data import read_idx

COUNTS = {"train": 3000, "t10k": 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of the four .gz files (default: where Debian's dataset-fashion-mnist puts them)",
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "mxtrain/data/fashion_sample")
    args = parser.parse_args()
    if args.out.resolve() == args.source.resolve():
        parser.error("--out must differ from --source, or the sample would replace the full set")
    args.out.mkdir(parents=True, exist_ok=True)
    for part, count in COUNTS.items():
        for name in (f"{part}-images-idx3-ubyte.gz", f"{part}-labels-idx1-ubyte.gz"):
            rows = read_idx(args.source / name)[:count]
            header = struct.pack(f">HBB{rows.ndim}I", 0, 0x08, rows.ndim, *rows.shape)
            (args.out / name).write_bytes(gzip.compress(header + rows.tobytes(), mtime=0))


if __name__ == "__main__":
    main()
