#!/usr/bin/env bash
# The GPU figures of docs/speed.md and docs/results.md. Install first: pip install ".[cuda,bench]"
set -euo pipefail

usage() {
  cat <<'TEXT'
usage: launch/gpu_results.sh [--data DIR] [--out DIR] [--dry-run] [PART...]

Without parts, runs all but `paper`, in this order. Each is sized for under 10 minutes on an H100.
  cifar_fs     SSFormers `fast` on CIFAR-FS
  speed        the benchmark's test episodes and heads
  speed_steps  the benchmark's training steps at one shot; speed_steps_5 at five
  speed_rest   the benchmark's other heads, overheads and photos
  fc100        SSFormers `fast` on FC100
  can          CAN `fast` on CIFAR-FS
  paper        SSFormers `paper` on CIFAR-FS, one model per shot count: over half an hour

--data is CIFAR-100; without it, that is downloaded. Finished runs are not repeated.
TEXT
}

root=$(cd "$(dirname "$0")/.." && pwd)
out=runs/gpu
data=
dry_run=false
parts=()
while (($#)); do
  case $1 in
    --data) data=${2:?--data needs a directory}; shift ;;
    --out) out=${2:?--out needs a directory}; shift ;;
    --dry-run) dry_run=true ;;
    -h | --help) usage; exit ;;
    cifar_fs | speed | speed_steps | speed_steps_5 | speed_rest | fc100 | can | paper) parts+=("$1") ;;
    *) echo "Unknown part or option: $1" >&2; usage >&2; exit 2 ;;
  esac
  shift
done
((${#parts[@]})) || parts=(cifar_fs speed speed_steps speed_steps_5 speed_rest fc100 can)

run() {
  printf '%q ' "$@"
  echo
  $dry_run || "$@"
}

train() { # NAME CONFIG [OPTION...]
  run python -m fsl_jax.main --workdir="$out/$1" --config="configs/$2" --config.data.path="$data" "${@:3}"
}

benchmark() { # NAME OPTION...
  run python "$root/benchmarks/run.py" --out "$out/$1.json" "${@:2}"
}

for part in "${parts[@]}"; do
  case $part in
    cifar_fs | fc100) train "ssformers-$part" "ssformers.py:$part,fast" ;;
    can) train can-cifar_fs can.py:cifar_fs,fast ;;
    speed) benchmark "$part" --parts test heads ;;
    speed_steps) benchmark "$part" --parts steps --only 1-shot ;;
    speed_steps_5) benchmark "$part" --parts steps --only 5-shot ;;
    speed_rest) benchmark "$part" --parts others overheads photos ;;
    paper) # One pre-training serves both shot counts.
      train paper-pretrain ssformers.py:cifar_fs,paper --config.train.steps=0
      for shots in 1 5; do
        train "paper-$shots-shot" ssformers.py:cifar_fs,paper --config.train.shots="$shots" \
          --config.pretrain.steps=0 --config.backbone.from_run="$out/paper-pretrain"
      done
      ;;
  esac
done
