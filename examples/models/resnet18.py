"""ResNet-18 on a photograph that is split by rows. Neighbours swap only the rows along their edges.

pyshmem run -n 4 examples/models/resnet18.py [photograph.jpg]

It was trained on 224 rows, so the further a subject is enlarged beyond that, the less sure it is.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import pretrained
import pyshmem as shmem
from pyshmem import ops

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # of ImageNet


def resnet18(x, weights):
    def conv_norm(x, conv, norm, stride=1):
        """A trained batch norm only scales and shifts each channel, which a convolution can do by itself."""
        gain = weights[f"{norm}.weight"] / (weights[f"{norm}.running_var"] + 1e-5) ** 0.5
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        weight = weights[f"{conv}.weight"] * gain[:, None, None, None]
        return ops.conv(x, weight, bias, strides=[stride] * 2, pads=[weight.shape[2] // 2] * 4)

    def relu(x):
        x.local.clip(0, None, out=x.local)
        return x

    def block(x, name, stride):
        y = relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        y.local[...] += x.local  # both paths end up split at the same rows
        return relu(y)

    x = relu(conv_norm(x, "conv1", "bn1", stride=2))
    x = ops.max_pool(x, (3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    for layer, stride in enumerate([1, 2, 2, 2], start=1):
        x = block(block(x, f"layer{layer}.0", stride), f"layer{layer}.1", 1)
    features = ops.global_average_pool(x).gather().ravel()
    return weights["fc.weight"] @ features + weights["fc.bias"]


def read_photograph(path, rows):
    """[1, 3, rows, columns], channels last as image files are. Every layer keeps that order."""
    if path is None:
        from skimage import data

        image, rows = Image.fromarray(data.chelsea()), rows or 900  # Stefan van der Walt's cat, CC0
    else:
        image = Image.open(path).convert("RGB")
    if rows:
        image = image.resize((max(rows * image.width // image.height, 1), rows))
    return ((np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def class_names():
    """The hub's files do not name ImageNet's classes. timm's do, and reading them imports no PyTorch."""
    if not (timm := find_spec("timm")):
        return [f"class {index} (`pip install --no-deps timm` for its name)" for index in range(1000)]
    lists = Path(timm.origin).parent / "data" / "_info"
    names = dict(
        line.split("\t") for line in (lists / "imagenet_synset_to_lemma.txt").read_text().splitlines()
    )
    return [names[synset] for synset in (lists / "imagenet_synsets.txt").read_text().split()]


parser = pretrained.parser(__doc__)
parser.add_argument("photograph", nargs="?", type=Path, help="default: scikit-image's cat, enlarged")
parser.add_argument("--rows", type=int, help="resize it to this height")
options = parser.parse_args()

shmem.init()
folder = pretrained.locate(options.weights, "timm/resnet18.a1_in1k", ["model.safetensors"])
image = ops.shard(read_photograph(options.photograph, options.rows), axis=2, device=options.device)
logits = np.float32(resnet18(image, pretrained.load(folder, pretrained.namespace(image))).tolist())

if shmem.my_pe() == 0:
    print(f"{shmem.n_pes()} PEs on {image.device}: {image.shape[2:]} pixels, split at rows {image.bounds}")
    pretrained.print_likeliest(logits, class_names().__getitem__)
    if options.save:
        np.save(options.save, logits)
