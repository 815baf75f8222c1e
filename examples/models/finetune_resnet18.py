"""Teaches ResNet-18 to tell a few large photographs apart. Each rank holds some rows of every one.

torchrun --nproc-per-node 2 examples/models/finetune_resnet18.py [photograph.jpg ...]

The network is plain PyTorch. One call splits it, and the losses are those of one process.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import pyshmem.torch

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # of ImageNet


def conv_and_norm(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = conv_and_norm(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = conv_and_norm(outputs, outputs, 3, 1)
        self.downsample = nn.Sequential(*conv_and_norm(inputs, outputs, 1, stride) if stride > 1 else ())

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu_()


def resnet18(weights):
    widths, model = [len(weights[f"layer{i}.0.conv1.weight"]) for i in range(1, 5)], nn.Sequential()
    model.conv1, model.bn1 = conv_and_norm(3, widths[0], 7, 2)
    model.relu, model.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for i, width in enumerate(widths):
        first = Block(widths[max(i - 1, 0)], width, 2 if i else 1)
        model.add_module(f"layer{i + 1}", nn.Sequential(first, Block(width, width, 1)))
    model.average, model.flatten, model.fc = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 1000),
    )
    model.load_state_dict(weights)
    return model


def read_weights(source):
    if Path(source).is_dir():
        return load_file(Path(source, "model.safetensors"))
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(source, "model.safetensors"))


def read_photographs(paths, size):
    if paths:
        images = [Image.open(path).convert("RGB") for path in paths]
    else:
        from skimage import data

        images = [
            Image.fromarray(each()) for each in (data.chelsea, data.coffee, data.astronaut, data.rocket)
        ]
    pixels = torch.tensor(np.stack([image.resize((size, size)) for image in images]))
    return ((pixels / 255 - MEAN) / DEVIATION).permute(0, 3, 1, 2)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("photographs", nargs="*", type=Path, help="default: four of scikit-image's")
parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a model of the hub, or its folder")
parser.add_argument(
    "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
)
parser.add_argument("--size", type=int, default=1024, help="the photographs' height and width")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

dist.init_process_group("pyshmem")
rank, ranks = dist.get_rank(), dist.get_world_size()
if options.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

rows = read_photographs(options.photographs, options.size).tensor_split(ranks, dim=2)[rank].to(options.device)
labels = torch.arange(len(rows), device=options.device)
model = pyshmem.torch.split_model(resnet18(read_weights(options.weights)).to(options.device), dim=2)
# After the global pooling every rank has the whole loss, so the mean of their gradients is the loss's own.
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(1, options.steps + 1):
    loss = nn.functional.cross_entropy(model(rows), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

dist.destroy_process_group()
