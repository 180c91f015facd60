"""easyfsl's counterpart of each head that it has, with the options that make ours equal to it.

    peer = PEERS["feat"](positions=1, channels=640)
    head = heads.build("feat", **peer.options)
    logits = peer.load(variables)(support, query)  # tensors [N, S, P, C] and [Q, P, C], unprepared

Both sides give the same softmax of the logits. The logits themselves may differ by a constant for
each query. PT-MAP agrees only on non-negative features, since easyfsl drops the negative ones.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from easyfsl import methods
from easyfsl.modules import MultiHeadAttention
from torch import Tensor, nn

Variables = dict[str, Any]
Scorer = Callable[[Tensor, Tensor], Tensor]


class Peer(NamedTuple):
    options: dict[str, Any]  # for `heads.build`
    load: Callable[[Variables], Scorer]  # takes our head's variables, {} if it has none


def _vectors(tokens: Tensor) -> Tensor:
    return tokens[:, 0] if tokens.shape[1] == 1 else tokens.mean(1)


def _maps(tokens: Tensor) -> Tensor:
    side = math.isqrt(tokens.shape[1])
    return tokens.unflatten(1, (side, side)).permute(0, 3, 1, 2).contiguous()


def _scorer(
    method: methods.FewShotClassifier,
    to_logits: Callable[[Tensor], Tensor],
    features: Callable[[Tensor], Tensor] = _vectors,
) -> Scorer:
    """One episode as easyfsl's own evaluation runs it, on the device that holds the tensors."""
    method.eval()
    device = torch.device("cpu")

    @torch.no_grad()
    def score(support: Tensor, query: Tensor) -> Tensor:
        nonlocal device
        if query.device != device:
            device = query.device
            method.to(device)
            method.feature_centering = method.feature_centering.to(device)
        ways, shots = support.shape[:2]
        labels = torch.arange(ways, device=device).repeat_interleave(shots)
        method.process_support_set(features(support.flatten(0, 1)), labels)
        return to_logits(method(features(query)))

    return score


def _tensor(array: Any) -> Tensor:
    return torch.tensor(np.asarray(array))


def _set(layer: nn.Module, **arrays: Any) -> None:
    for name, array in arrays.items():
        getattr(layer, name).data.copy_(_tensor(array))


def _set_dense(layer: nn.Module, params: Variables) -> None:
    _set(layer, weight=params["kernel"].T, bias=params["bias"])


def protonet(positions: int, channels: int) -> Peer:
    """easyfsl leaves the distance unsquared."""
    score = _scorer(methods.PrototypicalNetworks(), lambda distance: -distance.square())
    return Peer({"metric": "euclidean", "scale": 1.0}, lambda _: score)


def simpleshot(positions: int, channels: int) -> Peer:
    def load(variables: Variables) -> Scorer:
        mean = _tensor(variables["training"]["mean"]) if variables else None
        method = methods.SimpleShot(feature_centering=mean, feature_normalization=2)
        return _scorer(method, lambda cosine: 10 * cosine)

    return Peer({"scale": 10.0}, load)


class _MatchingWithoutContext(methods.MatchingNetworks):
    """Ours has no LSTMs. A query's norm is easyfsl's only scale."""

    def encode_support_features(self, support_features: Tensor) -> Tensor:
        return support_features

    def encode_query_features(self, query_features: Tensor) -> Tensor:
        return 10 * nn.functional.normalize(query_features)


def matching(positions: int, channels: int) -> Peer:
    score = _scorer(_MatchingWithoutContext(feature_dimension=channels), lambda log_p: log_p)
    return Peer({"scale": 10.0}, lambda _: score)


def relation(positions: int, channels: int) -> Peer:
    def load(variables: Variables) -> Scorer:
        params, statistics = variables["params"], variables["batch_stats"]
        method = methods.RelationNetworks(feature_dimension=channels)
        first, second, _, fc1, _, fc2, _ = method.relation_module
        stacked = np.concatenate(np.split(params["conv1"]["kernel"], 2, -1), -2)
        blocks = {"bn1": (first, stacked), "bn2": (second, params["conv2"]["kernel"])}
        for name, (block, kernel) in blocks.items():
            _set(block[0], weight=kernel.transpose(3, 2, 0, 1), bias=0.0)
            _set(block[1], weight=params[name]["scale"], bias=params[name]["bias"])
            moments = statistics[name]
            _set(block[1], running_mean=moments["mean"], running_var=moments["var"])
        _set_dense(fc1, params["fc1"])
        _set_dense(fc2, params["fc2"])
        method.relation_module[-1] = nn.Identity()  # our logits are before the sigmoid
        return _scorer(method, lambda logits: logits, _maps)

    return Peer({"width": channels, "hidden_width": 8}, load)


def feat(positions: int, channels: int) -> Peer:
    def load(variables: Variables) -> Scorer:
        params = variables["params"]["adapt"]
        attention = MultiHeadAttention(1, channels, channels, channels)
        projections = (attention.w_qs, attention.w_ks, attention.w_vs)
        for layer, weight in zip(projections, np.split(params["qkv"]["kernel"].T, 3), strict=True):
            _set(layer, weight=weight)
        _set_dense(attention.fc, params["out"])
        _set(attention.layer_norm, weight=params["norm"]["scale"], bias=params["norm"]["bias"])
        method = methods.FEAT(attention_module=attention)
        return _scorer(method, lambda distance: -distance.square() / 64)

    return Peer({"temperature": 64.0}, load)


def _tuned(kind: Any, options: dict[str, Any]) -> Peer:
    method = kind(
        feature_normalization=2,
        fine_tuning_steps=options["steps"],
        fine_tuning_lr=options["learning_rate"],
        temperature=options["scale"],
    )
    score = _scorer(method, lambda cosine: options["scale"] * cosine)
    return Peer(options, lambda _: score)


def tim(positions: int, channels: int) -> Peer:
    """easyfsl's defaults, at a learning rate that moves the prototypes enough to tell."""
    weights = {"support_weight": 1.0, "marginal_weight": 1.0, "conditional_weight": 0.1}
    return _tuned(methods.TIM, {"steps": 50, "learning_rate": 1e-3, "scale": 10.0, **weights})


def finetune(positions: int, channels: int) -> Peer:
    """For our `tim`, which without its two entropy terms is easyfsl's Finetune."""
    weights = {"support_weight": 1.0, "marginal_weight": 0.0, "conditional_weight": 0.0}
    return _tuned(methods.Finetune, {"steps": 50, "learning_rate": 1e-3, "scale": 10.0, **weights})


def pt_map(positions: int, channels: int) -> Peer:
    """easyfsl normalises before the power and never centres. Roots of unit L1 have unit L2."""
    score = _scorer(methods.PTMAP(feature_normalization=1), torch.log)
    options = {"power": 0.5, "sharpness": 10.0, "steps": 10, "step_size": 0.2}
    return Peer(options | {"centre": False, "sinkhorn_steps": 30}, lambda _: score)


PEERS: dict[str, Callable[[int, int], Peer]] = {
    peer.__name__: peer for peer in (protonet, simpleshot, matching, relation, feat, tim, pt_map)
}
