"""The networks of five code bases in PyTorch, under the keys that their checkpoints have."""

import argparse

import numpy as np
import torch
from torch import nn

WIDTHS = (4, 6, 8, 10)


def conv(inputs, outputs, size=3, stride=1, bias=False):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)


class Block(nn.Module):
    def __init__(self, inputs, width, strided):
        super().__init__()
        self.strided = strided
        self.conv1, self.conv3 = conv(inputs, width), conv(width, width)
        self.conv2 = conv(width, width, stride=1 + strided)
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(width) for _ in range(3))
        self.downsample = nn.Sequential(conv(inputs, width, 1, 1 + strided), nn.BatchNorm2d(width))

    def forward(self, x):
        active = nn.LeakyReLU(0 if self.strided else 0.1)
        y = active(self.bn2(self.conv2(active(self.bn1(self.conv1(x))))))
        y = active(self.bn3(self.conv3(y)) + self.downsample(x))
        return y if self.strided else nn.functional.max_pool2d(y, 2)


def named(**layers):
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network


def resnet(strided=False):
    stem = {"conv1": conv(3, 4), "bn1": nn.BatchNorm2d(4), "relu": nn.ReLU()} if strided else {}
    sizes = enumerate(zip((3 + strided, *WIDTHS), WIDTHS, strict=False), 1)
    return named(**stem, **{f"layer{i}": nn.Sequential(Block(*each, strided)) for i, each in sizes})


def conv_blocks(pools, slope=0.0):
    return [
        nn.Sequential(
            conv(inputs, width, bias=not slope),
            nn.BatchNorm2d(width),
            nn.LeakyReLU(slope),
            nn.MaxPool2d(2 if i < pools else 1),
        )
        for i, (inputs, width) in enumerate(zip((3, *WIDTHS), WIDTHS, strict=False))
    ]


def layers(blocks):
    return named(**{f"layer{i}": block for i, block in enumerate(blocks, 1)})


def randomised(network):
    torch.manual_seed(0)
    for key, value in network.state_dict().items():
        if value.ndim == 1:
            value.uniform_(*((0.5, 1.5) if key.endswith(("var", "weight")) else (-0.3, 0.3)))
    return network.eval()


def saved(form):
    """The backbone, and what that code would pass to torch.save."""
    saver, _, kind = form.partition(" ")
    backbone = {
        "can": lambda: resnet(strided=True),
        "rfs conv": lambda: layers(conv_blocks(3)),
        "feat conv": lambda: named(encoder=nn.Sequential(*conv_blocks(4))),
        "ssformers conv": lambda: layers(conv_blocks(2, 0.2)),
        "ssformers bare": lambda: layers(
            [*conv_blocks(2, 0.2)[:3], nn.Sequential(nn.Conv2d(8, 10, 3, bias=False))]
        ),
    }.get(form, resnet)()
    if saver == "can":
        cam = named(
            conv1=named(conv=nn.Conv2d(36, 6, 1), bn=nn.BatchNorm2d(6)), conv2=nn.Conv2d(6, 36, 1)
        )
        model = randomised(named(base=backbone, cam=cam, clasifier=nn.Conv2d(10, 64, 1)))
        return backbone, {"state_dict": model.state_dict(), "acc": np.float64(0.6), "epoch": 3}
    if saver == "ssformers":
        widths = {"key_head": 5, "query_head": 5, "value_head": 10}
        head = named(**{name: conv(10, width, 1) for name, width in widths.items()})
        return backbone, {"fsl": randomised(named(encoder=backbone, query=head)).state_dict()}
    if saver == "rfs":
        state = randomised(backbone).state_dict() | {"classifier.weight": torch.ones(64, 10)}
        return backbone, {"opt": argparse.Namespace(model="resnet12"), "model": state}
    if saver == "feat":
        return backbone, {
            "params": randomised(named(encoder=backbone, slf_attn=nn.Linear(2, 2))).state_dict()
        }
    model = named(module=named(encoder=backbone)) if kind == "parallel" else backbone
    return backbone, {"params": randomised(model).state_dict()}
