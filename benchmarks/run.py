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

import commands
import easyfsl_peers
import ours
import photos
import torch
import torch_peers
from measure import Timing, isolated
from workloads import Machine, Workload

from fsl_jax import heads

PAPERS = ("ssformers", "can")
PUBLISHED, TUNED, EASYFSL = "PyTorch as published", "PyTorch tuned", "easyfsl"
TARGETS = {  # speed-ups on two CPU cores, and on an H100
    ("test", PUBLISHED): (60, 100),
    ("test", TUNED): (2, 2),
    ("head", TUNED): (2, 4),
    ("step", PUBLISHED): (1.2, 3),
    ("step", TUNED): (1, 1.3),
    ("photos", photos.PEER): (1.2, 1.2),
    ("protonet", EASYFSL): (2, 10),
    ("tim", EASYFSL): (10, 100),
    ("pt_map", EASYFSL): (10, 100),
}
UNTUNED = {"ways": 10, "shots": 3, "size": 44}  # a shape that no default was chosen on

Row = dict[str, Any]


@dataclasses.dataclass
class Benchmark:
    machine: Machine
    peak_flops: float
    quick: bool
    only: str

    def workloads(self, methods: Any, *more: dict[str, Any], shots: Any = (1, 5)) -> list[Workload]:
        """Each method at these `shots`, and unless the run is quick, in `more` shapes."""
        shapes = [*({"shots": count} for count in shots), *(() if self.quick else more)]
        every = (Workload(self.machine, method, **shape) for method in methods for shape in shapes)
        chosen = [work for work in every if re.search(self.only, str(work))]
        if self.machine.tiny:  # one shape of each method
            chosen = list({work.method: work for work in chosen}.values())
        return chosen

    def row(
        self,
        name: str,
        own: Timing,
        peer: str | None = None,
        theirs: Timing | None = None,
        kind: str = "",
    ) -> Row:
        return {
            "name": name,
            "peer": peer,
            "speedup": theirs and theirs.median / own.median,
            "target": TARGETS.get((kind, peer or ""), (None, None))[self.machine.accelerator],
            "fsl_jax": own.summary()
            | {"share_of_matmul_peak": own.flops and own.flops / own.median / self.peak_flops},
            "peer_timing": theirs and theirs.summary(),
        }

    def test(self) -> Iterator[Row]:
        episodes = self.machine.episodes
        peers = {TUNED: torch_peers.tuned_test_episodes}
        for work in self.workloads(PAPERS, UNTUNED):
            expected, name = _expected(work, True), f"{episodes:,} test episodes, {work}"
            own = isolated(ours.test_episodes, work, 1 if self.quick else 3, episodes)
            published = {PUBLISHED: torch_peers.published_test_episodes} if work.ways == 5 else {}
            for peer, timed in (peers | published).items():
                theirs = isolated(timed, work, expected)
                yield self.row(name, own, peer, theirs, "test") | {"kept": expected.kept}

    def heads(self) -> Iterator[Row]:
        works = self.workloads(PAPERS, {"ways": 20, "shots": 10}, {"ways": 10, "shots": 3})
        works += self.workloads(["ssformers"], {"shots": 5, "unrelated_patches": True}, shots=())
        for work in works:
            expected = _expected(work, False)
            theirs = isolated(torch_peers.tuned_head, work, expected)
            own = isolated(ours.head_on_cached_features, work)
            yield self.row(f"head, {work}", own, TUNED, theirs, "head") | {"kept": expected.kept}

    def pretraining(self) -> Iterator[Row]:
        for backbone in ("conv4", "resnet12"):
            for size in (32,) if self.quick else (32, UNTUNED["size"]):
                work = Workload(self.machine, "ssformers", size=size, pretraining=backbone)
                if re.search(self.only, str(work)):
                    theirs = isolated(torch_peers.pretraining_step, work, _expected(work, True))
                    own = isolated(ours.training_step, work)
                    yield self.row(f"pre-training step, {work}", own, TUNED, theirs, "step")

    def steps(self) -> Iterator[Row]:
        for work in self.workloads(PAPERS, UNTUNED):
            expected, own = _expected(work, True), isolated(ours.training_step, work)
            for peer in (TUNED, PUBLISHED) if work.ways == 5 else (TUNED,):
                theirs = isolated(torch_peers.episodic_step, work, expected, peer == TUNED)
                yield self.row(f"episodic step, {work}", own, peer, theirs, "step")

    def others(self) -> Iterator[Row]:
        with_target = [method for method, peer in TARGETS if peer == EASYFSL]
        rest = [name for name in heads.names() if name not in (*PAPERS, *with_target)]
        works = self.workloads(with_target) + self.workloads(rest, {"shots": 5}, shots=())
        for work in self.workloads(["protonet", "ridge"]) if self.machine.tiny else works:
            if work.method not in easyfsl_peers.PEERS:
                yield self.row(f"head, {work}", isolated(ours.head_on_cached_features, work))
                continue
            options = easyfsl_peers.PEERS[work.method](*work.token_shape).options
            work = dataclasses.replace(work, head_options=tuple(options.items()))
            theirs = isolated(torch_peers.easyfsl_head, work, _expected(work, False))
            own = isolated(ours.head_on_cached_features, work)
            yield self.row(f"head, {work}", own, EASYFSL, theirs, work.method)

    def overheads(self) -> Iterator[Row]:
        for name, timing in commands.timings(self.machine):
            yield self.row(name, timing)
        for work in self.workloads(["can"] if self.quick else PAPERS, shots=(1,)):
            yield self.row(f"one validation, {work}", isolated(ours.validation, work))
        for work in self.workloads(["can"], {"shots": 1}, shots=()):  # for their peak memory
            for episodes in (self.machine.episodes // 10, self.machine.episodes * 10):
                own = isolated(ours.test_episodes, work, 1, episodes)
                yield self.row(f"{episodes:,} test episodes, {work}", own)

    def photos(self) -> Iterator[Row]:
        for name, own, theirs in photos.timings(self.machine, self.quick):
            yield self.row(name, own, theirs and photos.PEER, theirs, "photos")


PARTS: dict[str, Callable[[Benchmark], Iterator[Row]]] = {
    name: getattr(Benchmark, name)
    for name in ("test", "heads", "pretraining", "steps", "others", "overheads", "photos")
}


@functools.cache
def _expected(work: Workload, from_pixels: bool) -> Any:
    return isolated(ours.expected, work, from_pixels)


def _line(row: Row) -> str:
    line = f"{row['name']:62}"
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
    parser.add_argument("--quick", action="store_true", help="the main rows only")
    parser.add_argument("--tiny", action="store_true", help="try every part out, at a tiny size")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="", metavar="REGEX", help="as in 'can 5-way 1-shot'")
    arguments = parser.parse_args()

    tiny, quick = arguments.tiny, arguments.quick or arguments.tiny
    device = isolated(ours.device, tiny) | {"torch": torch.__version__}
    print(device, flush=True)
    budget = 0 if tiny else 0.5 if quick else 2
    machine = Machine(device["accelerator"], device["dtype"] == "bfloat16", budget, tiny)
    benchmark, rows = Benchmark(machine, device["matmul_peak_flops"], quick, arguments.only), []
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        for row in PARTS[part](benchmark):
            print(_line(row), flush=True)
            rows.append(row)
            arguments.out.write_text(json.dumps({"device": device, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
