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
check_verb "${arguments[0]}"
[[ ${gpus##*:} =~ ^[1-9][0-9]*$ ]] || die "--gpus-per-node takes a count, such as 4 or h100:4."
program=$(command -v fsl-jax) || die "fsl-jax is not on the PATH: activate its environment."

# --signal reaches the tasks and not this script, so only a time limit leads to the requeue:
# scancel ends the script too. 143 is fsl-jax's status after SIGTERM. A later attempt that
# saves nothing is the last. From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task.
job="#!/usr/bin/env bash
[[ -z \${SLURM_CPUS_PER_TASK-} ]] || export SRUN_CPUS_PER_TASK=\$SLURM_CPUS_PER_TASK
export FSL_JAX_PROGRESS=\$PWD/.fsl-jax-\$SLURM_JOB_ID.progress
status=0
srun $(quote "$program" "${arguments[@]}") --distributed || status=\$?
rm \"\$FSL_JAX_PROGRESS\" 2>/dev/null && idle=0 || idle=\${SLURM_RESTART_COUNT:-0}
if ((status == 143 && idle)); then
  echo 'Nothing was saved within the time limit. Submit again with a longer --time.' >&2
elif ((status == 143)); then
  scontrol requeue \"\$SLURM_JOB_ID\"
fi
exit \$status"
submit=(sbatch --job-name=fsl-jax "--gpus-per-node=$gpus" "--ntasks-per-node=${gpus##*:}"
  --signal=TERM@120 --requeue --open-mode=append ${options[@]+"${options[@]}"})

if $dry_run; then
  end=END
  while [[ $job == *"$end"* ]]; do end+=_; done
  printf "%s <<'%s'\n%s\n%s\n" "$(quote "${submit[@]}")" "$end" "$job" "$end"
else
  "${submit[@]}" <<<"$job"
fi
