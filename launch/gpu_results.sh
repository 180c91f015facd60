#!/usr/bin/env bash
# The GPU figures of docs/speed.md and docs/results.md. Install first: pip install ".[cuda,bench]"
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/gpu_results.sh [--data DIR] [--out DIR] [--tiny] [--dry-run] [PART...]

Without parts, runs all but `paper`, in this order. Each is sized for under 10 minutes on an H100.
  cifar_fs     SSFormers `fast` on CIFAR-FS
  speed        the benchmark's test episodes
  speed_heads  the benchmark's SSFormers and CAN on cached features
  speed_steps  the benchmark's pre-training steps, and its episodic steps at one shot
  speed_steps_5  the benchmark's other episodic steps
  speed_rest   the benchmark's other heads, learners, overheads and photos
  fc100        SSFormers `fast` on FC100
  can          CAN `fast` on CIFAR-FS
  paper        SSFormers `paper` on CIFAR-FS, one model per shot count: over half an hour

--data is CIFAR-100; without it, that is downloaded. Finished runs are not repeated.
--tiny tries the parts out on any device, with figures that mean nothing, in runs/tiny.
TEXT
}

root=$(cd "$(dirname "$0")/.." && pwd)
out=
tiny=false
data=
dry_run=false
parts=()
while (($#)); do
  case $1 in
    --data) data=${2:?--data needs a directory}; shift ;;
    --out) out=${2:?--out needs a directory}; shift ;;
    --tiny) tiny=true ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage; exit ;;
    cifar_fs | fc100 | can | paper) parts+=("$1") ;;
    speed | speed_heads | speed_steps | speed_steps_5 | speed_rest) parts+=("$1") ;;
    *) echo "Unknown part or option: $1" >&2; usage >&2; exit 2 ;;
  esac
  shift
done
((${#parts[@]})) || parts=(cifar_fs speed speed_heads speed_steps speed_steps_5 speed_rest fc100 can)

options=(--config.data.path="$data")
if $tiny; then
  options+=(--config.backbone.widths='4,4,4,4' --config.features.size=16 --config.features.grids=2)
  options+=(--config.{pretrain,train}.{steps=1,validations=0} --config.pretrain.batch=4)
  options+=(--config.{train,eval}.queries=1 --config.eval.{episodes=2,images_per_class=6})
  out=${out:-runs/tiny}
fi
out=${out:-runs/gpu}

run() {
  printf '%q ' "$@"
  echo
  $dry_run || "$@"
}

train() { # NAME CONFIG [OPTION...]
  run python -m fsl_jax.main --workdir="$out/$1" --config="configs/$2" "${options[@]}" "${@:3}"
}

benchmark() { # NAME OPTION...
  if $tiny; then set -- "$@" --tiny; fi
  run python "$root/benchmarks/run.py" --out "$out/$1.json" "${@:2}"
}

for part in "${parts[@]}"; do
  case $part in
    cifar_fs | fc100) train "ssformers-$part" "ssformers.py:$part,fast" ;;
    can) train can-cifar_fs can.py:cifar_fs,fast ;;
    speed) benchmark "$part" --parts test ;;
    speed_heads) benchmark "$part" --parts heads ;;
    speed_steps) benchmark "$part" --parts pretraining steps --only 'conv4|resnet12|1-shot' ;;
    speed_steps_5) benchmark "$part" --parts steps --only '[35]-shot' ;;
    speed_rest) benchmark "$part" --parts others learners overheads photos ;;
    paper) # One pre-training serves both shot counts.
      train paper-pretrain ssformers.py:cifar_fs,paper --config.train.steps=0
      for shots in 1 5; do
        train "paper-$shots-shot" ssformers.py:cifar_fs,paper --config.train.shots="$shots" \
          --config.pretrain.steps=0 --config.backbone.from_run="$out/paper-pretrain"
      done
      ;;
  esac
done
