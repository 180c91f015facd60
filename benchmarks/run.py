"""Time fsl_jax beside its peers, on whatever device is here. docs/speed.md explains the rows.

pip install ".[bench]" && python benchmarks/run.py --out speed.json
"""

import argparse
import dataclasses
import functools
import importlib.metadata
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import commands
import ours
import photos
from measure import Timing, isolated
from workloads import Machine, Workload

from fsl_jax import heads
from fsl_jax.learners.base import Learner

PAPERS = ("ssformers", "can")
LEARNERS = [name for name in heads.names() if issubclass(heads.find(name), Learner)]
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
    alone: bool

    def workloads(self, methods: Any, *more: dict[str, Any], shots: Any = (1, 5)) -> list[Workload]:
        """Each method at these `shots`, and unless the run is quick, in `more` shapes."""
        shapes = [*({"shots": count} for count in shots), *(() if self.quick else more)]
        every = (Workload(self.machine, method, **shape) for method in methods for shape in shapes)
        chosen = [work for work in every if re.search(self.only, str(work))]
        if self.machine.tiny and chosen:  # the first method at one shot, or the last at five
            return [chosen[0] if chosen[0].shots == 1 else chosen[-1]]
        return chosen

    def beside(self, peer: str, work: Workload, from_pixels: bool, *more: Any) -> Timing | None:
        """What the function `peer` of torch_peers.py times, unless fsl_jax runs alone."""
        if self.alone:
            return None
        return isolated(f"torch_peers:{peer}", work, _expected(work, from_pixels), *more)

    def row(
        self,
        name: str,
        own: Timing,
        peer: str = "",
        theirs: Timing | None = None,
        kind: str = "",
    ) -> Row:
        return {
            "name": name,
            "peer": theirs and peer,
            "speedup": theirs and theirs.median / own.median,
            "target": theirs and TARGETS.get((kind, peer), (None, None))[self.machine.accelerator],
            "fsl_jax": own.summary()
            | {"share_of_matmul_peak": own.flops and own.flops / own.median / self.peak_flops},
            "peer_timing": theirs and theirs.summary(),
        }

    def test(self) -> Iterator[Row]:
        episodes = self.machine.episodes
        for work in self.workloads(PAPERS, UNTUNED):
            name = f"{episodes:,} test episodes, {work}"
            own = isolated(ours.test_episodes, work, 1 if self.quick else 2, episodes)
            yield self.row(name, own, TUNED, self.beside("tuned_test", work, True), "test")
            if work.ways == 5 and (theirs := self.beside("published_test", work, True)):
                yield self.row(name, own, PUBLISHED, theirs, "test")

    def heads(self) -> Iterator[Row]:
        works = self.workloads(PAPERS, {"ways": 20, "shots": 10}, {"ways": 10, "shots": 3})
        works += self.workloads(["ssformers"], {"shots": 5, "unrelated_patches": True}, shots=())
        for work in works:
            own = isolated(ours.head_on_cached_features, work)
            theirs = self.beside("tuned_head", work, False)
            row = self.row(f"head, {work}", own, TUNED, theirs, "head")
            yield row if self.alone else row | {"kept": _expected(work, False).kept}

    def pretraining(self) -> Iterator[Row]:
        for backbone in ("resnet12",) if self.machine.tiny else ("conv4", "resnet12"):
            for size in (32,) if self.quick else (32, UNTUNED["size"]):
                work = Workload(self.machine, "ssformers", size=size, pretraining=backbone)
                if re.search(self.only, str(work)):
                    own = isolated(ours.training_step, work)
                    theirs = self.beside("pretraining_step", work, True)
                    yield self.row(f"pre-training step, {work}", own, TUNED, theirs, "step")

    def steps(self) -> Iterator[Row]:
        for work in self.workloads(PAPERS, UNTUNED):
            name, own = f"episodic step, {work}", isolated(ours.training_step, work)
            yield self.row(name, own, TUNED, self.beside("episodic_step", work, True, True), "step")
            if work.ways == 5 and (theirs := self.beside("episodic_step", work, True, False)):
                yield self.row(name, own, PUBLISHED, theirs, "step")

    def others(self) -> Iterator[Row]:
        with_target = [method for method, peer in TARGETS if peer == EASYFSL]
        rest = [name for name in heads.names() if name not in (*PAPERS, *with_target, *LEARNERS)]
        works = self.workloads(with_target) + self.workloads(rest, {"shots": 5}, shots=())
        for work in works[: 1 if self.machine.tiny else None]:
            theirs = None
            if not self.alone and (equal := isolated("torch_peers:as_in_easyfsl", work)):
                work, theirs = equal, self.beside("easyfsl_head", equal, False)
            own = isolated(ours.head_on_cached_features, work)
            yield self.row(f"head, {work}", own, EASYFSL, theirs, work.method)

    def learners(self) -> Iterator[Row]:
        """From pixels, with every block adapted."""
        episodes = 2 if self.machine.tiny else 10
        for work in self.workloads(LEARNERS, {"shots": 5}, shots=()):
            own = isolated(ours.test_episodes, work, 2, episodes)
            yield self.row(f"{episodes} test episodes, {work}", own)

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
        for name, own, theirs in photos.timings(self.machine, self.quick, self.alone):
            yield self.row(name, own, photos.PEER, theirs, "photos")


PARTS: dict[str, Callable[[Benchmark], Iterator[Row]]] = {
    name: getattr(Benchmark, name)
    for name in (
        "test",
        "heads",
        "pretraining",
        "steps",
        "others",
        "learners",
        "overheads",
        "photos",
    )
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
    parser.add_argument("--alone", action="store_true", help="no peers, so PyTorch is not needed")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--only", default="", metavar="REGEX", help="as in 'can 5-way 1-shot'")
    arguments = parser.parse_args()

    tiny, quick = arguments.tiny, arguments.quick or arguments.tiny
    device = isolated(ours.device, tiny)
    if not arguments.alone:
        device["torch"] = importlib.metadata.version("torch")
    print(device, flush=True)
    budget = 0 if tiny else 0.5 if quick else 3
    machine = Machine(device["accelerator"], device["dtype"] == "bfloat16", budget, tiny)
    peak, rows = device["matmul_peak_flops"], []
    benchmark = Benchmark(machine, peak, quick, arguments.only, arguments.alone)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        for row in PARTS[part](benchmark):
            print(_line(row), flush=True)
            rows.append(row)
            arguments.out.write_text(json.dumps({"device": device, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
