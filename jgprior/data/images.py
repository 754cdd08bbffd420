"""Fashion-MNIST (Xiao, Rasul & Vollgraf, Zalando; MIT licence)."""

from pathlib import Path

import numpy as np

from jgprior.data import sources
from jgprior.data.dataset import Dataset

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
_IMAGE_HEADER, _LABEL_HEADER = 16, 8


def _read(file: sources.File, header: int) -> np.ndarray:
    path = sources.fetch(file, installed=DEBIAN)
    return np.frombuffer(sources.contents(path), np.uint8, offset=header)


def load_images(name: str) -> Dataset:
    """Each row is a 28 × 28 image, flattened and scaled to [0, 1] by a fixed constant."""
    images, labels = sources.IMAGES[name]
    y = _read(labels, _LABEL_HEADER).astype(np.int32)
    return Dataset(_read(images, _IMAGE_HEADER).reshape(len(y), -1) / np.float32(255), y)
