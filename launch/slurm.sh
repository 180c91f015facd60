#!/usr/bin/env bash
# Submit an fsl_jax run to Slurm, with one process for each GPU. docs/scale.md has an example.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"

usage() {
  cat <<'END'
usage: launch/slurm.sh [--gpus-per-node=[TYPE:]N] [--dry-run] [SBATCH_OPTION...] -- ARGUMENT...

Submits `fsl-jax ARGUMENT...`, from the active environment and the current directory.
Other options, such as --nodes=2 --time=4:00:00 --partition=gpu, go to sbatch.
Near its time limit the run saves, and the job joins the queue again to resume it.
--dry-run prints the sbatch command and the job's script, and submits nothing.
END
}

gpus=1 dry_run=false options=() arguments=()
while (($#)); do
  case $1 in
    -h | --help) usage && exit ;;
    --gpus-per-node) gpus=${2-} && shift $(($# > 1)) ;;
    --gpus-per-node=*) gpus=${1#*=} ;;
    --dry-run) dry_run=true ;;
    --) arguments=("${@:2}") && break ;;
    *) options+=("$1") ;;
  esac
  shift
done
((${#arguments[@]})) || die "Give fsl-jax's arguments after --. See --help."
[[ ${gpus##*:} =~ ^[1-9][0-9]*$ ]] || die "--gpus-per-node takes a count, such as 4 or h100:4."
program=$(command -v fsl-jax) || die "fsl-jax is not on the PATH: activate its environment."

# --signal reaches the tasks and not this script, so only a time limit leads to the requeue:
# scancel ends the script too. 143 is fsl-jax's status after SIGTERM.
job="#!/usr/bin/env bash
status=0
srun $(quote "$program" "${arguments[@]}") --distributed || status=\$?
if ((status == 143)); then scontrol requeue \"\$SLURM_JOB_ID\"; fi
exit \$status"
submit=(sbatch --job-name=fsl-jax "--gpus-per-node=$gpus" "--ntasks-per-node=${gpus##*:}"
  --signal=TERM@120 --requeue --open-mode=append ${options[@]+"${options[@]}"})

if $dry_run; then
  printf "%s <<'END'\n%s\nEND\n" "$(quote "${submit[@]}")" "$job"
else
  "${submit[@]}" <<<"$job"
fi
