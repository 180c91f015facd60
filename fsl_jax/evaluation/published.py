"""Published 5-way accuracies in percent, on the test classes."""

from typing import NamedTuple

CONV4, RESNET12, WRN = "Conv-64F", "ResNet-12", "WRN-28-10"
BACKBONES = {"conv4": CONV4, "resnet12": RESNET12, "resnet12_strided": RESNET12}
MINI, TIERED, CIFAR, FC100 = "mini_imagenet", "tiered_imagenet", "cifar_fs", "fc100"

Pair = tuple[float | None, float | None]  # 1-shot and 5-shot

COMPARISONS: dict[str, dict[tuple[str, str], dict[str, Pair]]] = {
    "Chen et al. 2021, Tables 1 and 2": {
        ("ProtoNet", CONV4): {
            MINI: (49.42, 68.20),
            TIERED: (53.31, 72.69),
            CIFAR: (55.50, 72.00),
            FC100: (35.30, 48.60),
        },
        ("DN4", CONV4): {MINI: (51.24, 71.02), TIERED: (53.37, 74.45)},
        ("DeepEMD", CONV4): {MINI: (52.15, 65.52), TIERED: (50.89, 66.12)},
        ("SSFormers", CONV4): {MINI: (55.00, 70.55), TIERED: (55.54, 73.72)},
        ("CovaMNet", CONV4): {MINI: (51.19, 67.65), TIERED: (54.98, 71.51)},
        ("DSN", CONV4): {MINI: (51.78, 68.99), TIERED: (53.22, 71.06)},
        ("DSN", RESNET12): {MINI: (62.64, 78.83), TIERED: (67.39, 82.85)},
        ("GLoFA", RESNET12): {MINI: (66.12, 81.37), TIERED: (69.75, 83.58)},
        ("ArL", RESNET12): {MINI: (65.21, 80.41)},
        ("PSST", RESNET12): {MINI: (64.05, 80.24)},
        ("TADAM", RESNET12): {FC100: (40.10, 56.10)},
        ("MetaOptNet", RESNET12): {CIFAR: (72.60, 84.30), FC100: (41.10, 55.50)},
        ("MABAS", RESNET12): {CIFAR: (73.51, 85.49), FC100: (42.31, 57.56)},
        ("Fine-tuning, transductive", WRN): {CIFAR: (76.58, 85.79), FC100: (43.16, 57.57)},
        ("Relation Network", "Conv-256F"): {CIFAR: (55.00, 69.30)},
        ("Ridge regression (R2D2)", "Conv-512F"): {CIFAR: (65.30, 79.40)},
        ("ProtoNet", RESNET12): {
            MINI: (62.59, 78.60),
            TIERED: (68.37, 83.43),
            CIFAR: (72.20, 83.50),
            FC100: (37.50, 52.50),
        },
        ("FEAT", RESNET12): {MINI: (66.78, 82.05), TIERED: (70.80, 84.79)},
        ("RENet", RESNET12): {MINI: (67.60, 82.58), TIERED: (71.61, 85.28), CIFAR: (74.51, 86.60)},
        ("SSFormers", RESNET12): {
            MINI: (67.25, 82.75),
            TIERED: (72.52, 86.61),
            CIFAR: (74.50, 86.61),
            FC100: (43.72, 58.92),
        },
    },
    "Hou et al. 2019, Table 1": {
        ("Relation Network", CONV4): {MINI: (50.44, 65.32), TIERED: (54.48, 71.32)},
        ("MAML", CONV4): {TIERED: (51.67, 70.30)},
        ("MTL", RESNET12): {MINI: (61.20, 75.50)},
        ("LEO", WRN): {MINI: (61.76, 77.59), TIERED: (66.33, 81.44)},
        ("MetaOptNet", RESNET12): {MINI: (62.64, 78.63), TIERED: (65.99, 81.56)},
        ("MetaNet", "ConvNet"): {MINI: (49.21, None)},
        ("MM-Net", "ConvNet"): {MINI: (53.37, 66.97)},
        ("adaNet", RESNET12): {MINI: (56.88, 71.94)},
        ("TADAM", RESNET12): {MINI: (58.50, 76.70)},
        ("TPN", RESNET12): {MINI: (59.46, 75.65)},
        ("CAN", RESNET12): {MINI: (63.85, 79.44), TIERED: (69.89, 84.23)},
        ("CAN+T", RESNET12): {MINI: (67.19, 80.64), TIERED: (73.21, 84.93)},
    },
    # The two papers above misprint or lack these.
    "Ravi and Larochelle 2017": {("Matching Networks", CONV4): {MINI: (43.56, 55.31)}},
    "Finn et al. 2017": {("MAML", "Conv-32F"): {MINI: (48.70, 63.11)}},
    "Bertinetto et al. 2019": {("MAML", "Conv-32F"): {CIFAR: (58.90, 71.50)}},
    "Tian et al. 2020": {
        ("Rethink-Distill", RESNET12): {
            MINI: (64.82, 82.14),
            TIERED: (71.52, 86.03),
            CIFAR: (73.90, 86.90),
            FC100: (44.60, 60.90),
        },
    },
    "Zhang et al. 2020": {("DeepEMD", RESNET12): {MINI: (65.91, 82.41), TIERED: (71.16, 86.03)}},
    "Rizve et al. 2021": {
        ("Invariant-equivariant", RESNET12): {
            MINI: (67.28, 84.78),
            TIERED: (72.21, 87.08),
            CIFAR: (77.87, 89.74),
            FC100: (47.76, 65.30),
        },
    },
    "Bendou et al. 2022": {
        ("ASY", RESNET12): {TIERED: (74.31, 87.86)},
        ("EASY", "two networks, 12M parameters in all"): {
            MINI: (70.63, 86.28),
            CIFAR: (75.24, 88.38),
            FC100: (47.94, 64.14),
        },
    },
}

ABLATIONS: dict[tuple[str, str], dict[str, Pair]] = {  # all on miniImageNet
    ("Chen et al. 2021, Table 3", RESNET12): {
        "SSFormers, no patches": (63.15, 79.15),
        "SSFormers, no attention layer": (66.84, 79.72),
        "SSFormers, cosine matching": (64.35, 80.17),
    },
    ("Chen et al. 2021, Table 4", RESNET12): {
        "SSFormers, 5x5": (65.20, 80.07),
        "SSFormers, 4x4": (66.37, 81.06),
        "SSFormers, 3x3": (65.17, 81.69),
        "SSFormers, 2x2": (65.18, 80.10),
        "SSFormers, 5x5 + 3x3": (66.38, 81.82),
        "SSFormers, 4x4 + 3x3": (66.08, 81.50),
        "SSFormers, 4x4 + 2x2": (67.25, 82.75),
        "SSFormers, 3x3 + 2x2": (67.05, 82.53),
    },
    ("Chen et al. 2021, Table 6", RESNET12): {
        "Rethink-Distill, blur": (None, 49.30),
        "Rethink-Distill, pepper": (None, 63.97),
        "Rethink-Distill, jitter": (None, 81.05),
        "SSFormers, blur": (None, 77.17),
        "SSFormers, pepper": (None, 66.74),
        "SSFormers, jitter": (None, 81.21),
    },
    ("Hou et al. 2019, Table 2 and section 5.3", RESNET12): {
        "ProtoNet, metric loss only": (55.46, 69.00),
        "ProtoNet, with the global loss": (61.30, 76.70),
        "Matching Networks, metric loss only": (55.29, 67.74),
        "Matching Networks, with the global loss": (59.14, 73.81),
        "CAN, mean kernel": (63.55, 78.88),
        "CAN, learned kernel": (63.38, 79.08),
    },
    ("Hou et al. 2019, Table 3", "backbone not stated"): {
        "Matching Networks, inductive": (53.52, 66.20),
        "Matching Networks+T": (56.31, 69.80),
        "ProtoNet, inductive": (53.68, 70.44),
        "ProtoNet+T": (55.15, 71.12),
        "Relation Network, inductive": (50.65, 64.18),
        "Relation Network+T": (52.40, 65.36),
    },
}


class Figure(NamedTuple):
    method: str
    backbone: str
    accuracy: dict[int, float]  # by shots
    source: str


def comparisons(dataset: str) -> list[Figure]:
    """Whole methods, without their ablations."""
    return [
        _figure(method, backbone, pairs[dataset], source)
        for source, table in COMPARISONS.items()
        for (method, backbone), pairs in table.items()
        if dataset in pairs
    ]


def find(dataset: str, method: str, backbone: str) -> Figure | None:
    """A method's figure: with this `backbone.name` if there is one, or else with another."""
    figures = [figure for figure in comparisons(dataset) if figure.method == method]
    figures += [
        _figure(method, their_backbone, table[method], source)
        for (source, their_backbone), table in ABLATIONS.items()
        if dataset == MINI and method in table
    ]
    return max(figures, key=lambda figure: figure.backbone == BACKBONES.get(backbone), default=None)


def is_standard(row: dict[str, object]) -> bool:
    """Whether a row of results.json has the task and the data that published figures have."""
    task = row["split"], row["ways"], row["dirichlet"], row["labeled_fraction"]
    return task == ("test", 5, 0, 1) and bool(row["comparable"])


def _figure(method: str, backbone: str, pair: Pair, source: str) -> Figure:
    accuracy = {shots: value for shots, value in zip((1, 5), pair, strict=True) if value}
    return Figure(method, backbone, accuracy, source)
