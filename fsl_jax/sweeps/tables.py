"""The papers' tables as rows to train and test. A row's label is its name in published.py."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Options = Mapping[str, Any]
NONE: Options = {}


class Run(NamedTuple):
    name: str  # of its directory: sweeps that share a directory share runs of one name
    method: str  # a file in configs/
    options: Options = NONE
    recipe: str = ""  # in place of the sweep's


class Row(NamedTuple):
    name: str
    label: str
    run: Run
    test: Options = NONE  # test the run again with these
    head: str = ""  # test it with the head and features of this file in configs/
    against: str = ""  # the name of the row to take differences from; by default the first


class Sweep(NamedTuple):
    title: str
    rows: tuple[Row, ...]
    dataset: str = "mini_imagenet"
    recipe: str = "paper"
    options: Options = NONE  # the user's come after these, and a row's own after the user's
    costs: bool = False  # show parameters, FLOPs and the time per query
    quoted: tuple[str, ...] = ()  # methods of the paper's table that have a published figure only
    chart: bool = False


LABELS = {
    "protonet": "ProtoNet",
    "simpleshot": "SimpleShot",
    "matching": "Matching Networks",
    "ridge": "Ridge regression (R2D2)",
    "logistic": "Logistic regression",
    "relation": "Relation Network",
    "dn4": "DN4",
    "deepemd": "DeepEMD",
    "feat": "FEAT",
    "can": "CAN",
    "ssformers": "SSFormers",
    "tim": "TIM",
    "pt_map": "PT-MAP",
    "alpha_tim": "Alpha-TIM",
    "tpn": "TPN",
    "meta_baseline": "Meta-Baseline",
    "metaoptnet": "MetaOptNet",
    "dsn": "DSN",
    "covamnet": "CovaMNet",
    "renet": "RENet",
    "frn": "FRN",
    "anil": "ANIL",
    "leo": "LEO",
    "masked_kmeans": "Masked soft k-means",
    "rethink_distill": "Rethink-Distill",
    "maml": "MAML",
    "mtl": "MTL",
    "tadam": "TADAM",
    "fine_tuning": "Fine-tuning",
}
PRETRAINING = Run(
    "pretrain", "protonet", {"train.steps": 0, "head.metric": "cosine", "head.scale": 10.0}
)
LABELLED_PART = {"data.labeled_fraction": 0.4}
UNLABELLED = LABELLED_PART | {"eval.unlabeled": 20}


def trained(method: str) -> Row:
    return Row(method, LABELS[method], Run(method, method))


def on_conv4(method: str) -> Row:
    return Row(f"{method}-conv4", LABELS[method], Run(method, method, recipe="paper_conv"))


def on_pretraining(method: str) -> Row:
    """A head without parameters, with no episodic training."""
    return Row(method, LABELS[method], PRETRAINING, head=method)


def varied(row: Row, suffix: str, words: str, options: Options) -> Row:
    """The row trained with other options."""
    name = f"{row.name}-{suffix}"
    run = row.run._replace(name=name, options={**row.run.options, **options})
    return Row(name, f"{row.label}, {words}", run, against=row.name)


def retested(row: Row, suffix: str, words: str, test: Options) -> Row:
    """The row's own weights, tested with other options."""
    name, label = f"{row.name}-{suffix}", f"{row.label}, {words}".removesuffix(", ")
    return row._replace(name=name, label=label, test={**row.test, **test}, against=row.name)


def self_trained(row: Row) -> Row:
    return retested(row._replace(label=f"{row.label}+T"), "t", "", {"eval.self_training": True})


def imbalanced(row: Row) -> Row:
    """Dirichlet(2) queries, as Veilleux et al. (2021) propose."""
    against = row.against and f"{row.against}-dirichlet"
    return retested(row, "dirichlet", "", {"eval.dirichlet": 2.0})._replace(against=against)


def with_grids(*grids: int) -> Row:
    words = " + ".join(f"{grid}x{grid}" for grid in grids)
    return varied(
        SSFORMERS, "-".join(["grids", *map(str, grids)]), words, {"features.grids": grids}
    )


def joint_learning(row: Row) -> tuple[Row, Row]:
    """Section 5.3 of the CAN paper: without and with the global loss."""
    weights = {"train.metric_weight": 1.0, "train.global_weight": 0.0}
    alone = varied(row, "metric", "metric loss only", weights)
    weights = {"train.metric_weight": 0.5, "train.global_weight": 1.0}
    return alone, varied(row, "global", "with the global loss", weights)._replace(
        against=alone.name
    )


def in_can_recipe(head: str, options: Options) -> Row:
    options = {"head.name": head, "features.kind": "vector", "head.scale": 7.0, **options}
    return Row(f"can-{head}", LABELS[head], Run("", "can", options))


def semi_supervised(method: str) -> tuple[Row, ...]:
    """Trained with unlabelled images, and tested without them, with them, and with distractors."""
    row = trained(method)
    semi = varied(row, "semi", "unlabelled images", {})
    without = retested(semi, "off", "", {"eval.unlabeled": 0})
    distractors = {"train.distractors": 5, "eval.distractors": 5}
    distracted = varied(row, "semi-distractors", "unlabelled images and distractors", distractors)
    return (
        without._replace(label=f"{row.label}, tested without unlabelled images", against=""),
        *(other._replace(against=without.name) for other in (semi, distracted)),
    )


def semi_supervised_test(row: Row) -> tuple[Row, ...]:
    """As `semi_supervised`, for weights that were trained with every label."""
    without = retested(row, "labelled", "", LABELLED_PART)
    distractors = UNLABELLED | {"eval.distractors": 5}
    return (
        without._replace(against="pretrain-labelled"),
        retested(without, "semi", "unlabelled images", UNLABELLED),
        retested(without, "semi-distractors", "unlabelled images and distractors", distractors),
    )


def corrupted(row: Row) -> tuple[Row, ...]:
    kinds = "blur", "pepper", "jitter"
    return row, *(retested(row, kind, kind, {"eval.corruption": kind}) for kind in kinds)


PRETRAINED = Row("pretrain", "ProtoNet, pre-training only", PRETRAINING)
PROTONET, CAN, SSFORMERS = map(trained, ("protonet", "can", "ssformers"))
CAN_T = self_trained(CAN)
CAN_ABLATIONS = (
    varied(CAN, "mean", "mean kernel", {"head.fusion": "mean"}),
    varied(CAN, "learned", "learned kernel", {"head.fusion": "learned"}),
)
SSFORMERS_ABLATIONS = (
    varied(SSFORMERS, "map", "no patches", {"features.kind": "map"}),
    varied(SSFORMERS, "no-attention", "no attention layer", {"head.attention": False}),
    varied(SSFORMERS, "cosine", "cosine matching", {"head.matching": "cosine"}),
)
TRANSDUCTIVE = (
    self_trained(PRETRAINED)._replace(label="ProtoNet+T, pre-training only"),
    *map(on_pretraining, ("tim", "pt_map", "alpha_tim")),
    trained("tpn"),
)
MAML, FINE_TUNING = trained("maml"), on_pretraining("fine_tuning")
# At the second order's rate, its approximate gradient spoils the pre-trained features.
FIRST_ORDER = varied(
    MAML, "first-order", "first order", {"head.first_order": True, "train.backbone_rate": 0.01}
)
TRANSDUCTIVE_TUNING = retested(FINE_TUNING, "t", "transductive", {"head.transductive": True})
GRIDS = ((4, 2), (5,), (4,), (3,), (2,), (5, 3), (4, 3), (3, 2))

SWEEPS = {
    "ssformers-table1": Sweep(
        "SSFormers and others on mini_imagenet or tiered_imagenet",
        (
            *map(on_conv4, ("protonet", "covamnet", "dn4", "dsn", "deepemd", "ssformers")),
            *map(trained, ("protonet", "can", "dsn", "deepemd", "feat", "renet", "ssformers")),
        ),
        quoted=("GLoFA", "ArL", "PSST"),
    ),
    "ssformers-table2": Sweep(
        "SSFormers and others on cifar_fs or fc100",
        (
            *map(on_conv4, ("protonet", "relation", "ridge")),
            *map(trained, ("protonet", "tadam", "metaoptnet")),
            TRANSDUCTIVE_TUNING,
            *map(trained, ("renet", "ssformers")),
        ),
        dataset="cifar_fs",
        quoted=("MABAS",),
    ),
    "ssformers-table3": Sweep("SSFormers without each part", (SSFORMERS, *SSFORMERS_ABLATIONS)),
    "ssformers-table4": Sweep("SSFormers' patch grids", tuple(with_grids(*g) for g in GRIDS)),
    "ssformers-table5": Sweep(
        "Attention methods",
        (PROTONET, CAN, trained("feat"), trained("renet"), SSFORMERS),
        dataset="tiered_imagenet",
    ),
    "ssformers-table6": Sweep(
        "SSFormers and Rethink-Distill on corrupted images",
        (*corrupted(trained("rethink_distill")), *corrupted(SSFORMERS)),
    ),
    "ssformers-figure3": Sweep(
        "Semi-supervised SSFormers, soft k-means with and without its mask, and DSN",
        sum(map(semi_supervised, ("protonet", "masked_kmeans", "dsn", "ssformers")), ()),
        chart=True,
        recipe="paper_semi",
        options=UNLABELLED | {"train.unlabeled": 5},
    ),
    "can-table1": Sweep(
        "CAN and others on mini_imagenet or tiered_imagenet",
        (
            *map(on_conv4, ("protonet", "matching", "relation", "dn4", "maml")),
            *map(trained, ("mtl", "leo", "metaoptnet", "tadam", "can", "tpn")),
            CAN_T,
        ),
        costs=True,
        quoted=("MetaNet", "MM-Net", "adaNet"),
    ),
    "can-table2": Sweep(
        "CAN's global loss, fusion and self-training",
        (
            *joint_learning(in_can_recipe("protonet", {"head.metric": "cosine"})),
            *joint_learning(in_can_recipe("matching", {})),
            CAN._replace(against="can-protonet-global"),
            *CAN_ABLATIONS,
            CAN_T,
        ),
        costs=True,
    ),
    "can-table3": Sweep(
        "Self-training for other heads",
        tuple(
            row
            for plain in map(trained, ("matching", "protonet", "relation"))
            for row in (plain._replace(label=f"{plain.label}, inductive"), self_trained(plain))
        ),
        recipe="paper_conv",
    ),
    "methods": Sweep(
        "Every method and ablation, from one pre-training",
        (
            PRETRAINED,
            *map(on_pretraining, ("simpleshot", "matching", "ridge", "logistic", "dn4", "deepemd")),
            PROTONET,
            joint_learning(PROTONET)[1]._replace(against=PROTONET.name),
            *joint_learning(trained("matching")),
            *map(trained, ("relation", "feat", "meta_baseline", "metaoptnet", "dsn", "covamnet")),
            *map(trained, ("renet", "frn", "anil", "leo", "rethink_distill")),
            MAML,
            FIRST_ORDER,
            *map(trained, ("mtl", "tadam")),
            FINE_TUNING,
            CAN,
            *CAN_ABLATIONS,
            SSFORMERS,
            *SSFORMERS_ABLATIONS,
            CAN_T,
            TRANSDUCTIVE_TUNING,
            *TRANSDUCTIVE,
            *map(imbalanced, (PRETRAINED, CAN, CAN_T, *TRANSDUCTIVE)),
            *semi_supervised_test(PRETRAINED),
            *semi_supervised_test(SSFORMERS),
        ),
        dataset="cifar_fs",
        recipe="small",
    ),
}
