"""Cut mnist-sample from the four original MNIST files: python scripts/cut_mnist_sample.py FOLDER"""

import gzip
import struct
import sys
from pathlib import Path

import numpy as np

from fedwitness.fl_nodes.data.sets.idx import find_idx, read_idx
from fedwitness.fl_nodes.data.sets.mnist import FILES, SAMPLE_FOLDER


def cut(source: Path, target: Path) -> None:
    rng = np.random.default_rng(0)
    for images_name, labels_name, each in (*FILES[:2], 800), (*FILES[2:], 200):
        images, labels = (
            read_idx(find_idx(source, images_name), 3),
            read_idx(find_idx(source, labels_name), 1),
        )
        chosen = np.sort([rng.choice(np.flatnonzero(labels == d), each, replace=False) for d in range(10)], None)
        for name, array in (images_name, images[chosen]), (labels_name, labels[chosen]):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (target / name).write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


if __name__ == "__main__":
    cut(Path(sys.argv[1]), SAMPLE_FOLDER)
