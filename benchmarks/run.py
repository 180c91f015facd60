"""Time fsl_jax beside its peers, on whatever device is here. docs/speed.md explains the rows.

pip install ".[bench]" && python benchmarks/run.py --out speed.json
"""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import easyfsl_peers
import ours
import torch
import torch_peers
from measure import Timing, isolated
from workloads import EPISODES, Workload

from fsl_jax import heads

PAPERS = ("ssformers", "can")
PUBLISHED, TUNED, EASYFSL = "PyTorch as published", "PyTorch tuned", "easyfsl"
TARGETS = {  # speed-ups on two CPU cores, and on an H100
    ("test", PUBLISHED): (60, 100),
    ("head", TUNED): (4, 4),
    ("step", PUBLISHED): (1.2, 3),
    ("step", TUNED): (None, 1.3),
    ("protonet", EASYFSL): (2, 10),
    ("tim", EASYFSL): (10, 100),
    ("pt_map", EASYFSL): (10, 100),
}

Row = dict[str, Any]


@dataclasses.dataclass
class Benchmark:
    device: dict[str, Any]
    quick: bool
    only: str

    def workloads(
        self, methods: Any, shots: tuple[int, ...] = (1, 5), ways: int = 5
    ) -> Iterator[Workload]:
        for method in methods:
            for count in shots:
                work = Workload(
                    method, count, self.device["accelerator"], 0.5 if self.quick else 2, ways
                )
                if re.search(self.only, str(work)):
                    yield work

    def row(
        self,
        name: str,
        own: Timing,
        peer: str | None = None,
        theirs: Timing | None = None,
        kind: str = "",
    ) -> Row:
        peak = self.device["matmul_peak_flops"]
        return {
            "name": name,
            "peer": peer,
            "speedup": theirs and theirs.median / own.median,
            "target": TARGETS.get((kind, peer or ""), (None, None))[self.device["accelerator"]],
            "fsl_jax": own.summary()
            | {"share_of_matmul_peak": own.flops and own.flops / own.median / peak},
            "peer_timing": theirs and theirs.summary(),
        }

    def test(self) -> Iterator[Row]:
        for work in self.workloads(PAPERS):
            theirs = isolated(torch_peers.published_test_episodes, work, _expected(work, True))
            own = isolated(ours.test_episodes, work, 1 if self.quick else 3)
            yield self.row(f"{EPISODES:,} test episodes, {work}", own, PUBLISHED, theirs, "test")

    def heads(self) -> Iterator[Row]:
        large = () if self.quick else self.workloads(PAPERS, (10,), 20)
        for work in (*self.workloads(PAPERS), *large):
            theirs = isolated(torch_peers.tuned_head, work, _expected(work, False))
            own = isolated(ours.head_on_cached_features, work)
            yield self.row(f"head, {work}", own, TUNED, theirs, "head" if work.ways == 5 else "")

    def steps(self) -> Iterator[Row]:
        for work in self.workloads(PAPERS):
            # Compiling PyTorch's step takes most of a minute on a CPU.
            peers = (PUBLISHED,) if self.quick else (PUBLISHED, TUNED)
            expected, own = _expected(work, True), isolated(ours.training_step, work)
            for peer in peers:
                theirs = isolated(torch_peers.training_step, work, expected, peer == TUNED)
                yield self.row(f"training step, {work}", own, peer, theirs, "step")

    def others(self) -> Iterator[Row]:
        with_target = [method for method, peer in TARGETS if peer == EASYFSL]
        rest = [name for name in heads.names() if name not in (*PAPERS, *with_target)]
        for work in (
            *self.workloads(with_target),
            *self.workloads(rest, () if self.quick else (5,)),
        ):
            if work.method not in easyfsl_peers.PEERS:
                yield self.row(f"head, {work}", isolated(ours.head_on_cached_features, work))
                continue
            options = easyfsl_peers.PEERS[work.method](*work.token_shape).options
            work = dataclasses.replace(work, head_options=tuple(options.items()))
            theirs = isolated(torch_peers.easyfsl_head, work, _expected(work, False))
            own = isolated(ours.head_on_cached_features, work)
            yield self.row(f"head, {work}", own, EASYFSL, theirs, work.method)

    def overheads(self) -> Iterator[Row]:
        if self.quick:
            return
        for name, timing in ours.commands().items():
            yield self.row(f"fsl-jax {name}", timing)
        for work in self.workloads(PAPERS, (1,)):
            yield self.row(f"one validation, {work}", isolated(ours.validation, work))
        for work in self.workloads(("can",), (1,)):  # for their peak memory
            for episodes in (EPISODES // 10, EPISODES * 10):
                own = isolated(ours.test_episodes, work, 1, episodes)
                yield self.row(f"{episodes:,} test episodes, {work}", own)

    def photos(self) -> Iterator[Row]:
        import photos

        yield from isolated(photos.rows, self.quick)


PARTS: dict[str, Callable[[Benchmark], Iterator[Row]]] = {
    name: getattr(Benchmark, name)
    for name in ("test", "heads", "steps", "others", "overheads", "photos")
}


@functools.cache
def _expected(work: Workload, from_pixels: bool) -> Any:
    return isolated(ours.expected, work, from_pixels)


def _line(row: Row) -> str:
    line = f"{row['name']:50}"
    if own := row.get("fsl_jax"):
        line += f"{own['median_seconds']:9.3f} s"
    if row["peer"]:
        line += f"  {row['speedup']:6.1f}x {row['peer']}"
    if row["target"]:
        line += f" (target {row['target']}x{'' if row['speedup'] >= row['target'] else ', missed'})"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.json")
    parser.add_argument("--quick", action="store_true", help="the rows with targets, in 5 minutes")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="", metavar="REGEX", help="as in 'can 5-way 1-shot'")
    arguments = parser.parse_args()

    device = isolated(ours.device) | {"torch": torch.__version__}
    print(device, flush=True)
    benchmark, rows = Benchmark(device, arguments.quick, arguments.only), []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        for row in PARTS[part](benchmark):
            print(_line(row), flush=True)
            rows.append(row)
            arguments.out.write_text(json.dumps({"device": device, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
