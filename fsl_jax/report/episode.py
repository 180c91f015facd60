"""The papers' pictures of one episode: 1-shot, with one query per class, drawn at random."""

import jax
import numpy as np
from jax import Array

from fsl_jax import heads
from fsl_jax.data import sampling
from fsl_jax.data.sampling import Task
from fsl_jax.heads.base import Figure
from fsl_jax.report import attention
from fsl_jax.report.analysis import Sample
from fsl_jax.report.charts import Sheet, Tile
from fsl_jax.types import Scores, Support

MOST_WAYS = 5
COLOURS = ("red", "yellow")


class Shown:
    """The episode that is drawn. Class n has support image n and query n."""

    def __init__(self, sample: Sample, seed: int) -> None:
        task, split = Task(min(sample.task.ways, MOST_WAYS), 1, 1), sample.split
        episode = next(sampling.episodes(jax.random.PRNGKey(seed), split.index(), task, 1))
        rows = episode.rows.reshape(2, task.ways)
        self.names = [split.classes[n] for n in episode.classes[0]]
        self.support_images, self.query_images = split.images[rows]
        self.support, self.query = sample.tokens[rows]
        self.grids = attention.grids_of(sample.encoder.module, self.query.shape[1])

        def score(support: Array, query: Array) -> Scores:
            head = sample.head.module.bind(sample.head.variables)
            return heads.score(head, Support.full(support[:, None]), query)

        self._score = jax.jit(score)
        self.logits, self.extras = self.score(self.support, self.query)

    def score(self, support: np.ndarray, query: np.ndarray) -> Scores:
        return jax.device_get(self._score(support, query))

    def queries(self) -> list[Tile]:
        verdicts = (
            "✓ right" if n == best else "✗ wrong" for n, best in enumerate(self.logits.argmax(1))
        )
        return [
            Tile(image, name, verdict)
            for image, name, verdict in zip(self.query_images, self.names, verdicts, strict=True)
        ]

    def supports(self) -> list[Tile]:
        return [Tile(image) for image in self.support_images]

    def heat_maps(self, images: np.ndarray, values: Array) -> list[Tile]:
        """Lay over image n the values [Q, N, P] between query n and its own class."""
        return [
            Tile(attention.heat_map(image, np.asarray(values[n, n]), self.grids))
            for n, image in enumerate(images)
        ]


def sheets(sample: Sample, seed: int) -> dict[str, Sheet]:
    """By figure name. A head without attention has none."""
    if (figure := sample.head.module.drawn_as) is None:
        return {}
    shown = Shown(sample, seed)
    if figure is Figure.PATCHES:
        return {"patches": _patches(shown)}
    return {"attention": _cross_attention(shown), "activation": _activation(shown)}


def _patches(shown: Shown) -> Sheet:
    """Figure 5 of the SSFormers paper."""
    ways, grids = len(shown.names), shown.grids
    # Against one class alone, a patch's partner is its best match in that class.
    partners = [
        shown.score(support[None], shown.query).extras["partner"] for support in shown.support
    ]
    rivals = np.where(np.eye(ways, dtype=bool), -np.inf, shown.logits).argmax(1)
    central_first = np.argsort(np.linalg.norm(attention.cells(grids) - 0.5, axis=1), kind="stable")
    masked: list[Tile] = []
    own: list[Tile] = []
    other: list[Tile] = []
    for q, kept in enumerate(np.asarray(shown.extras["kept"])):
        marked = list(zip(central_first[kept[central_first]], COLOURS, strict=False))
        image = attention.dim_dropped(shown.query_images[q], kept, grids)
        masked.append(Tile(attention.framed(image, marked, grids)))
        for tiles, n, name in ((own, q, ""), (other, rivals[q], shown.names[rivals[q]])):
            partner = np.asarray(partners[n][q])
            matched = np.isin(np.arange(len(kept)), partner[kept])
            image = attention.dim_dropped(shown.support_images[n], matched, grids)
            marks = [(partner[patch], colour) for patch, colour in marked]
            tiles.append(Tile(attention.framed(image, marks, grids), name))
    return [
        ("query", shown.queries()),
        ("kept patches", masked),
        ("best matches in\nits own class", own),
        ("and in the\nnearest other", other),
    ]


def _cross_attention(shown: Shown) -> Sheet:
    return [
        ("query", shown.queries()),
        ("its attention", shown.heat_maps(shown.query_images, shown.extras["query_attention"])),
        ("support", shown.supports()),
        ("its attention", shown.heat_maps(shown.support_images, shown.extras["class_attention"])),
    ]


def _activation(shown: Shown) -> Sheet:
    """Figure 4 of the CAN paper: each position's score against the other, attended, image."""
    of_query = shown.extras["position_logits"]
    # Cross attention treats both sides alike, so swapping them scores the support's positions.
    of_support = shown.score(shown.query, shown.support).extras["position_logits"]
    return [
        ("query", shown.queries()),
        ("its activation", shown.heat_maps(shown.query_images, of_query)),
        ("support", shown.supports()),
        ("its activation", shown.heat_maps(shown.support_images, of_support)),
    ]
