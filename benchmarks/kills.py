"""Kill a small run with SIGKILL at random moments, and check that it ends as an unbroken one does.

  python benchmarks/kills.py --kills=20

After each kill the same command starts again. It must resume from the newest complete checkpoint,
and end with the same weights, optimiser state, learning curves and results, bit for bit.
"""

import argparse
import collections
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

STAGES = ("pretrain", "train")
EVERY = 3  # steps between checkpoints: so few that much of the time goes to saving
OPTIONS = {
    "checkpoint_every": EVERY,
    "backbone.widths": "8,8,8,8",
    "backbone.pools": 1,
    "features.size": 8,
    "pretrain.batch": 256,
    "pretrain.optimizer": "sgd",
    "pretrain.average": 0.9,
    "train.validations": 2,
    "validation.episodes": 20,
    "validation.images_per_class": 8,
    "eval.episodes": 200,
    "eval.queries": 3,
    "eval.shots": 1,
    "eval.images_per_class": 8,
}


class Run:
    def __init__(self, workdir: Path, steps: int) -> None:
        self.workdir, self.steps = workdir, steps
        self.log = workdir.with_suffix(".log")

    def start(self) -> subprocess.Popen[bytes]:
        options = OPTIONS | {f"{stage}.steps": self.steps for stage in STAGES}
        command = [sys.executable, "-m", "fsl_jax.main", "--config=configs/can.py"]
        command += [f"--workdir={self.workdir}", *(f"--config.{k}={v}" for k, v in options.items())]
        with self.log.open("w") as log:
            env = os.environ | {"JAX_PLATFORMS": "cpu"}
            return subprocess.Popen(command, stdout=log, stderr=log, env=env)

    def saved(self) -> int:
        """The steps, of both stages, up to the newest complete checkpoint."""
        return sum(max(map(int, filter(str.isdigit, self._names(s))), default=0) for s in STAGES)

    def moment(self) -> str:
        """Where a run that has just been killed was."""
        if "all options" not in self.log.read_text():
            return "starting"
        if self.saved() == 2 * self.steps:
            return "testing"
        stage = STAGES[self.saved() // self.steps]
        return f"{stage}, in mid-save" if not all(map(str.isdigit, self._names(stage))) else stage

    def _names(self, stage: str) -> list[str]:
        folder = self.workdir / "checkpoints" / stage
        return [path.name for path in folder.iterdir()] if folder.exists() else []

    def check_resumed_from(self, saved: int) -> None:
        printed = self.log.read_text()
        found = sum(int(step) for step in re.findall(r"found step (\d+)", printed))
        if "damaged" in printed or (self.saved() > saved and found != saved):
            sys.exit(f"{saved} steps were saved, but the run said:\n{printed}")

    def finish(self) -> dict[str, Any]:
        """Run to the end. Returns all that should not depend on the kills."""
        saved = self.saved()
        if self.start().wait():
            sys.exit(f"The run failed:\n{self.log.read_text()}")
        self.check_resumed_from(saved)
        files = [self.workdir / "results.json", *self.workdir.glob("episodes/*.npy")]
        outcome = {file.name: file.read_bytes() for file in files}
        for stage in STAGES:
            path = self.workdir / "checkpoints" / stage / str(self.steps) / "about" / "metadata"
            about = json.loads(path.read_text())
            outcome[f"{stage} curve"] = about["curve"]
            outcome |= {f"{stage} {part}": about["checksums"][part] for part in ("latest", "best")}
        return outcome

    def kill(self, after_step: int | None, seconds: float) -> str:
        """Start, and kill `seconds` after the run has saved `after_step`, or after its start."""
        saved, process = self.saved(), self.start()
        try:
            while after_step is not None and process.poll() is None:
                if self.saved() >= after_step and "all options" in self.log.read_text():
                    break
                time.sleep(0.005)
            time.sleep(seconds)
        finally:
            process.kill()
        if process.wait() >= 0:
            sys.exit(f"The run ended before it could be killed:\n{self.log.read_text()}")
        self.check_resumed_from(saved)
        return self.moment()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kills = random.Random(arguments.seed), arguments.kills
    steps = EVERY * 2 * max(kills, 3)

    # One kill falls in each equal part of the run, so that both stages get theirs. Of many, two
    # also fall in start-up and one in the test.
    extra = 3 if kills >= 10 else 0
    part = 2 * steps / (kills - extra)
    plan: list[tuple[int | None, float]] = [
        (int(part * (i + rng.uniform(0, 0.7))), rng.uniform(0, 0.3)) for i in range(kills - extra)
    ]
    if extra:
        plan.insert(rng.randrange(len(plan)), (None, rng.uniform(0, 2)))
        plan = [(None, rng.uniform(0, 2)), *plan, (2 * steps, rng.uniform(0, 0.3))]

    with tempfile.TemporaryDirectory() as folder:
        expected = Run(Path(folder, "unbroken"), steps).finish()
        run, moments = Run(Path(folder, "killed"), steps), collections.Counter[str]()
        for number, (after_step, seconds) in enumerate(plan, 1):
            moments[moment := run.kill(after_step, seconds)] += 1
            print(f"kill {number}: {moment}; {run.saved()} of {2 * steps} steps saved", flush=True)
        outcome = run.finish()
    if different := [name for name in expected if outcome.get(name) != expected[name]]:
        sys.exit(f"These differ from the unbroken run's: {', '.join(different)}.")
    print(f"Identical to the unbroken run after {kills} kills: {dict(moments)}")


if __name__ == "__main__":
    main()
