"""The papers' pictures of one episode: 1-shot, with one query per class, drawn at random."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from matplotlib.figure import Figure as Drawing
from scipy import special

from fsl_jax import heads, ops
from fsl_jax.data import sampling
from fsl_jax.data.sampling import Task
from fsl_jax.heads.base import Figure
from fsl_jax.report import attention, charts
from fsl_jax.report.analysis import Sample
from fsl_jax.report.charts import Sheet, Tile
from fsl_jax.report.lettering import lettered
from fsl_jax.types import Bound, Scores, Support, Variables

MOST_WAYS, TSNE_IMAGES = 5, 15
OWN_EXTRAS = ("kept", "partner", "query_attention", "class_attention", "position_logits")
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
        self.score = _scorer(sample.head)
        self.logits, self.extras = self.score(self.support, self.query)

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
        """Lay over image n the values [Q, P] of query n, or those [Q, N, P] for its own class."""
        own = np.asarray(values, float)
        own = own[np.arange(len(own)), np.arange(len(own))] if own.ndim == 3 else own
        scale = float(own.min()), float(own.max())
        return [
            Tile(attention.heat_map(image, cells, self.grids, scale), scale=scale)
            for image, cells in zip(images, own, strict=True)
        ]


def figures(sample: Sample, seed: int) -> dict[str, Drawing]:
    """By name. A head whose scores have no extras has none."""
    shown, figure = Shown(sample, seed), sample.head.module.drawn_as
    sheets, extras = {}, dict(shown.extras)
    if sample.has_images and figure is Figure.PATCHES:
        sheets["patches"] = _patches(shown)
    elif sample.has_images and figure is Figure.CROSS_ATTENTION:
        sheets = {"attention": _cross_attention(shown), "activation": _activation(shown)}
    extras = {k: v for k, v in extras.items() if not sheets or k not in OWN_EXTRAS}
    ways, positions = shown.query.shape[:2]
    on_image = sample.has_images and 1 < positions == sum(np.square(shown.grids))
    shapes = ((ways, positions), (ways, ways, positions)) if on_image else ()
    if maps := [name for name in extras if np.shape(extras[name]) in shapes]:
        rows = [
            (lettered(name, 20), shown.heat_maps(shown.query_images, extras.pop(name)))
            for name in maps
        ]
        sheets["extra_maps"] = [("query", shown.queries()), *rows]
    drawn = {name: charts.sheet(sheet) for name, sheet in sheets.items()}
    if others := {k: v for k, v in extras.items() if np.shape(v)[:1] == (ways,) and np.size(v)}:
        drawn["extras"] = charts.matrices(others, shown.names)
    return drawn


def beside_protonet(sample: Sample, method: str, seed: int) -> Drawing:
    """Figure 4 of the SSFormers paper. A head's similarity is its score with one as the example."""
    rows = charts.some_rows(sample.split, MOST_WAYS, TSNE_IMAGES, seed)
    tokens, vectors = sample.tokens[rows], sample.vectors[rows]
    own = special.log_softmax(_scorer(sample.head)(tokens, tokens).logits, 1)
    similarities = {"ProtoNet, same features": ops.cosine(vectors, vectors), method: own}
    return charts.side_by_side(similarities, sample.split, rows, seed)


def _scorer(head: Bound) -> Callable[[np.ndarray, np.ndarray], Scores]:
    """One example of each class [N, P, C], and queries [Q, P, C] -> their scores."""

    @jax.jit
    def score(variables: Variables, support: Array, query: Array) -> Scores:
        return heads.score(head.module.bind(variables), Support.full(support[:, None]), query)

    return lambda support, query: jax.device_get(score(head.variables, support, query))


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
            marks = [(partner[patch], colour) for patch, colour in marked]
            tiles.append(Tile(attention.framed(shown.support_images[n], marks, grids), name))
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
