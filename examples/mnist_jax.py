"""Trains a small network on MNIST in JAX, with each batch split over all devices. The last fifth is held out.

python examples/mnist_jax.py t10k-images-idx3-ubyte.gz t10k-labels-idx1-ubyte.gz
"""

import argparse

import jax
import jax.numpy as jnp
import loaderd
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("images")
parser.add_argument("labels")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

mesh = Mesh(np.array(jax.devices()), ("batch",))
with loaderd.Loader(args.labels, batch_size=1, framework="numpy") as labels:
    samples = len(labels)


def load(subset: range, shuffle: bool) -> loaderd.Loader:
    return loaderd.Loader(
        {"image": args.images, "label": args.labels},
        fields={"image": {"normalize": {"mean": 0.13, "std": 0.31}}},
        subset=subset,
        global_batch_size=64,
        shuffle=shuffle,
        sharding=NamedSharding(mesh, PartitionSpec("batch")),  # type: ignore[no-untyped-call]
    )


@jax.jit
def predict(weights: list[jax.Array], image: jax.Array) -> jax.Array:
    return jax.nn.relu(image.reshape(len(image), -1) @ weights[0]) @ weights[1]


def loss(weights: list[jax.Array], image: jax.Array, label: jax.Array) -> jax.Array:
    return -(jax.nn.log_softmax(predict(weights, image)) * jax.nn.one_hot(label, 10)).sum(1).mean()


@jax.jit
def step(weights: list[jax.Array], image: jax.Array, label: jax.Array, rate: float) -> list[jax.Array]:
    slopes = jax.grad(loss)(weights, image, label)
    return [weight - rate * slope for weight, slope in zip(weights, slopes, strict=True)]


train = load(range(samples * 4 // 5), shuffle=True)
test = load(range(samples * 4 // 5, samples), shuffle=False)
random = np.random.default_rng(0)
weights = [jnp.asarray(random.normal(0, 0.02, shape), jnp.float32) for shape in [(784, 256), (256, 10)]]

for epoch in range(args.epochs):
    for image, label in train:
        weights = step(weights, image, label, 0.3 * (1 - epoch / args.epochs))
        if jax.default_backend() == "cpu":
            weights[0].block_until_ready()  # Its collectives can deadlock when many steps are queued.

    hits: list[bool] = []
    for batch in test:
        image, label = batch
        # Shards have equal sizes, so the last step may hold filler.
        hits.extend(np.asarray(predict(weights, image).argmax(1) == label)[batch.valid])
    print(f"epoch {epoch}: accuracy {np.mean(hits):.4f} on {len(hits)} images")
