"""SSFormers and CAN in plain PyTorch, computed directly as the papers state them.

Each module takes its initial values from fsl_jax's variables, so that outputs can be compared.
Heads take support [E, N, S, P, C] and query [E, Q, P, C], as their `prepare` returns them.
"""

from typing import Any

import numpy as np
import torch
from ml_collections import ConfigDict
from torch import Tensor, nn
from torch.nn import functional as F

Tensors = list[Tensor]


def _parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(np.ascontiguousarray(array)))


def linear(kernel: np.ndarray, bias: np.ndarray | None = None) -> nn.Linear:
    layer = nn.Linear(kernel.shape[0], kernel.shape[1], bias=bias is not None)
    layer.weight = _parameter(kernel.T)
    if bias is not None:
        layer.bias = _parameter(bias)
    return layer


def _conv_bn(params: Any, suffix: str = "", stride: int = 1) -> nn.Sequential:
    """A fresh BatchNorm is the same on both sides, so only the kernel is copied."""
    kernel = params[f"conv{suffix}"]["kernel"]
    size, _, inputs, outputs = kernel.shape
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    conv.weight = _parameter(kernel.transpose(3, 2, 0, 1))
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, params: Any, strided: bool) -> None:
        super().__init__()
        stride = 2 if strided else 1
        self.activate = nn.ReLU(inplace=True) if strided else nn.LeakyReLU(0.1, inplace=True)
        self.path = nn.Sequential(
            *(_conv_bn(params, "1"), self.activate),
            *(_conv_bn(params, "2", stride), self.activate),
            _conv_bn(params, "3"),
        )
        self.skip = _conv_bn(params, "_skip", stride)
        self.pool = nn.Identity() if strided else nn.MaxPool2d(2)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.activate(self.path(x) + self.skip(x)))


def backbone(options: ConfigDict, params: Any) -> nn.Sequential:
    blocks = [params[f"block{i}"] for i in (1, 2, 3, 4)]
    layers: list[nn.Module] = []
    if options.name == "resnet12_strided":
        layers += [_conv_bn(params, "_stem"), nn.ReLU(inplace=True)]
    for i, block in enumerate(blocks):
        if options.name == "conv4":
            layers += [_conv_bn(block), nn.ReLU(inplace=True)]
            layers += [nn.MaxPool2d(2)] if i < options.pools else []
        else:
            layers.append(ResidualBlock(block, options.name == "resnet12_strided"))
    return nn.Sequential(*layers)


class SSFormers(nn.Module):
    """With the `best_claim` mask, as the paper's ResNet-12 runs have it."""

    def __init__(self, params: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = (
            linear(params[name]) for name in ("w_query", "w_key", "w_value")
        )

    def prepare(self, tokens: Tensor) -> tuple[Tensors, Tensors]:
        """What an image brings to the support, and to the query."""
        keys, values = self.key(tokens), self.value(tokens)
        as_query = [self.query(tokens), F.normalize(values, dim=-1)]
        return [keys / keys.shape[-1] ** 0.5, values], as_query

    def forward(self, support: Tensors, query: Tensors) -> Tensor:
        (keys, values), (queries, unit_values) = (x.flatten(2, 3) for x in support), query
        relation = torch.einsum("eqpc,enjc->eqpnj", queries, keys)
        claim, nearest = relation.detach().flatten(3).max(-1)
        rivals = nearest[..., None] == nearest[..., None, :]
        winner = claim[..., None, :].masked_fill(~rivals, -torch.inf).argmax(-1)
        kept = winner == torch.arange(queries.shape[2], device=queries.device)
        attention = (relation * kept[..., None, None]).softmax(-1)
        aligned = F.normalize(torch.einsum("eqpnj,enjc->eqnpc", attention, values), dim=-1)
        return torch.einsum("eqic,eqnpc->eqnip", unit_values, aligned).amax(-1).sum(-1)

    def loss(self, support: Tensors, query: Tensors, labels: Tensor, classes: Tensor) -> Tensor:
        return F.cross_entropy(self(support, query).flatten(0, 1), labels.flatten())


class CAN(nn.Module):
    def __init__(self, params: Any, classifier: Any) -> None:
        super().__init__()
        first, second = linear(**params["fuse"]["w1"]), linear(**params["fuse"]["w2"])
        self.meta = nn.Sequential(first, nn.BatchNorm1d(first.out_features), nn.ReLU(), second)
        self.classifier = classifier and linear(**classifier["params"])

    def fuse(self, correlation: Tensor) -> Tensor:
        pooled = correlation.mean(-2)
        kernel = self.meta(pooled.flatten(0, 2)).view(pooled.shape)
        return ((correlation * kernel[..., None, :]).mean(-1) / 0.025).softmax(-1)

    def prepare(self, tokens: Tensor) -> tuple[Tensors, Tensors]:
        return [tokens], [tokens, 1 / tokens.norm(dim=-1, keepdim=True).clamp(1e-12)]

    def attend(self, support: Tensors, query: Tensors) -> tuple[Tensor, Tensor]:
        """The pooled class maps [E, Q, N, C], and the attended query maps [E, Q, N, P, C]."""
        maps, (tokens, to_unit) = support[0].mean(2), query
        units = tokens * to_unit, F.normalize(maps, dim=-1)
        correlation = torch.einsum("eqic,enjc->eqnij", *units)
        maps = maps[:, None] * (1 + self.fuse(correlation.transpose(-1, -2)))[..., None]
        return maps.mean(3), tokens[:, :, None] * (1 + self.fuse(correlation))[..., None]

    def forward(self, support: Tensors, query: Tensors) -> Tensor:
        pooled, attended = self.attend(support, query)
        return 7 * (F.normalize(pooled, dim=-1) * F.normalize(attended.mean(3), dim=-1)).sum(-1)

    def loss(self, support: Tensors, query: Tensors, labels: Tensor, classes: Tensor) -> Tensor:
        pooled, attended = self.attend(support, query)
        cosines = (F.normalize(pooled, dim=-1)[..., None, :] * F.normalize(attended, dim=-1)).sum(
            -1
        )
        positions = attended.shape[3]
        metric = F.cross_entropy(
            7 * cosines.flatten(0, 1), labels.view(-1, 1).expand(-1, positions)
        )
        own = attended.take_along_dim(labels[..., None, None, None], 2).squeeze(2).flatten(0, 1)
        targets = classes.gather(1, labels).view(-1, 1).expand(-1, positions)
        return 0.5 * metric + F.cross_entropy(self.classifier(own).transpose(1, 2), targets)


def head(method: str, weights: dict[str, Any]) -> Any:
    params = weights["head"]["params"]
    return SSFormers(params) if method == "ssformers" else CAN(params, weights.get("classifier"))


class Network(nn.Module):
    def __init__(self, config: ConfigDict, weights: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone(config.backbone, weights["encoder"]["params"]["backbone"])
        self.head = head(config.method, weights)
        self.classifier = linear(**weights["classifier"]["params"])
        self.patches = config.features.kind == "pyramid"

    def forward(self, views: Tensor) -> Tensor:
        """[E, images, patches or 1, 3, H, W] -> tokens [E, images, P, C]."""
        maps = self.backbone(views.flatten(0, 2))
        tokens = maps.mean((2, 3)) if self.patches else maps.flatten(2).transpose(1, 2)
        return tokens.reshape(*views.shape[:2], -1, maps.shape[1])
