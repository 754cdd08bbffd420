"""A pretrained ResNet-18 from Hugging Face as frozen features, with a learned prior on the head.

Each simulated shop photographs Fashion-MNIST's sandals, sneakers and boots at its own angle. A new shop labels 10.
Run, with the `pretrained` extra: python examples/pretrained_resnet.py
"""

import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, stats
from sklearn.decomposition import PCA

import jgprior as jg

MODEL = "timm/resnet18.a1_in1k"
OLD_SHOPS, NEW_SHOPS, PHOTOS, LABELLED = 30, 10, 40, 10


def download() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


@jax.jit
def features(weights: dict[str, Any], images: Any) -> Any:
    def layer(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        kernel, part = weights[f"{convolution}.weight"], lambda name: weights[f"{norm}.{name}"][:, None, None]
        # Padded by hand: on a CPU, the convolution's own padding of a 2 × 2 image is fifty times slower.
        x = jnp.pad(x, [(0, 0)] * 2 + [(kernel.shape[-1] // 2,) * 2] * 2)
        x = jax.lax.conv(x, kernel, (stride, stride), "VALID")
        return (x - part("running_mean")) * jax.lax.rsqrt(part("running_var") + 1e-5) * part("weight") + part("bias")

    x = jax.image.resize((images[:, None] - 0.45) / 0.226, (len(images), 3, 64, 64), "linear")
    x = jax.nn.relu(layer(x, "conv1", "bn1", 2))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0.weight" in weights
        inner = jax.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + halves))
        x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = jax.nn.relu(x + layer(inner, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((2, 3))


def compare(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each new shop's test loss."""
    data, rng = jg.data.load("fashion_mnist_test"), np.random.default_rng(0)
    labels = np.asarray(data.target, int)
    rows = rng.choice(np.flatnonzero(np.isin(labels, [5, 7, 9])), (OLD_SHOPS + NEW_SHOPS, PHOTOS), replace=False)
    photos, y = np.asarray(data.features, np.float32)[rows].reshape(*rows.shape, 28, 28), labels[rows]
    turned = (ndimage.rotate(each, rng.normal(0, 20), (1, 2), reshape=False, order=1) for each in photos)
    x = np.stack([features(weights, each) for each in turned])
    reduce = PCA(12, random_state=0).fit(np.vstack(x[:OLD_SHOPS])).transform
    old = reduce(np.vstack(x[:OLD_SHOPS])), y[:OLD_SHOPS].ravel()
    prior = jg.estimators.learn_prior(*old, np.arange(OLD_SHOPS).repeat(PHOTOS), LABELLED, likelihood="classes")
    pooled, losses = jg.estimators.Classifier().fit(*old), []
    for inputs, kinds in zip(map(reduce, x[OLD_SHOPS:]), y[OLD_SHOPS:], strict=True):
        seen, scored = (inputs[:LABELLED], kinds[:LABELLED]), (inputs[LABELLED:], kinds[LABELLED:])
        carried, alone = (jg.estimators.Classifier(each).fit(*seen) for each in (prior, None))
        knows_all = len(alone.classes_) == 3  # else it could not be scored, and is credited with a uniform guess
        losses.append([carried.losses(*scored).mean(), alone.losses(*scored).mean() if knows_all else np.log(3)])
        losses[-1].append(pooled.losses(*scored).mean())
    return dict(zip(("learned prior", "no pooling", "complete pooling"), np.transpose(losses), strict=True))


if __name__ == "__main__":
    try:
        weights = download()
    except (ImportError, OSError) as error:
        sys.exit(f"Skipped: {MODEL} cannot be had ({error}). It needs the `pretrained` extra and a network.")
    warnings.simplefilter("ignore", jg.FitNote)
    for method, losses in compare(weights).items():
        print(f"{method:17} {losses.mean():.3f} ± {stats.sem(losses):.3f}")
