#!/usr/bin/env bash
# Run fsl_jax on a Cloud TPU VM or pod slice. docs/scale.md has a worked example.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$0")/common.sh"

usage() {
  cat <<'END'
usage: launch/tpu.sh COMMAND NAME --zone=ZONE [OPTION...] [-- ARGUMENT...]

commands:
  create    make the TPU; needs --type
  install   put this checkout, and any --data, on all workers
  run       start `fsl-jax ARGUMENT...` on all workers, and return unless it fails at once
  logs      follow the workers' output until they end, and fail if they did
  stop      make the run save and exit
  resume    after a preemption: make the TPU again, install and run; needs --type
  delete    delete the TPU, and all that is on its disks

options:
  --zone=ZONE, --project=PROJECT
  --type=TYPE          as v4-8, v5litepod-16, v5p-8 or v6e-4
  --runtime=VERSION    by default, the one for the type
  --spot               cheaper, and may be preempted
  --create-flag=FLAG   one more flag for gcloud's create; may be repeated
  --data=PATH          a file or folder that workers then have as data/<its name>
  --wait=SECONDS       for how long run watches for a failure (10)
  --dry-run            print the gcloud commands, and run none
END
}

tpu_vm() {
  local words=(gcloud compute tpus tpu-vm "$@" "--zone=$zone" ${project:+"--project=$project"})
  if $dry_run; then
    printf '%s\n' "$(quote "${words[@]}")"
  else
    "${words[@]}"
  fi
}

on_workers() {
  tpu_vm ssh "$name" --worker=all "--command=set -e; mkdir -p ~/fsl_jax/data; cd ~/fsl_jax; $1"
}

check_type() {
  [[ $type ]] || die "$command needs --type, such as --type=v5litepod-8."
  [[ $runtime ]] || case $type in
    v[234]-*) runtime=tpu-ubuntu2204-base ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    *) die "No runtime is known for --type=$type. Give one with --runtime." ;;
  esac
}

check_arguments() {
  ((${#arguments[@]})) || die "$command needs fsl-jax's arguments after --."
  check_verb "${arguments[0]}"
}

kept_in_bucket() {
  [[ " ${arguments[*]}" == *" --workdir"[=\ ]gs://* ]]
}

do_create() {
  check_type
  tpu_vm create "$name" "--accelerator-type=$type" "--version=$runtime" \
    ${create_flags[@]+"${create_flags[@]}"}
}

# gcloud copies to several workers only with its key in an agent. Its first ssh has made that key.
add_key_to_agent() {
  local key=$HOME/.ssh/google_compute_engine status=0
  [[ -f $key ]] || return 0
  ssh-add -l >/dev/null 2>&1 || status=$?
  if ((status == 2)); then # there is no agent
    eval "$(ssh-agent -s)" >/dev/null
    own_agent=true
  fi
  ssh-add -T "$key.pub" 2>/dev/null || ssh-add "$key"
}

do_install() {
  on_workers "flock -n run.lock true || { echo A run is going: stop it first. >&2; exit 1; }"
  local archive=source.tar.gz
  if ! $dry_run; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"; [[ ! $own_agent ]] || ssh-agent -k >/dev/null' EXIT
    add_key_to_agent
    archive=$scratch/$archive
    COPYFILE_DISABLE=1 tar -czf "$archive" -C "$(dirname "$0")/.." --exclude=__pycache__ \
      pyproject.toml README.md fsl_jax configs
  fi
  tpu_vm scp "$archive" "$name:fsl_jax/" --worker=all
  [[ ! $data ]] || tpu_vm scp "$data" "$name:fsl_jax/data/" --worker=all --recurse
  # The images' own Python is too old, so uv brings one.
  on_workers "rm -rf source; mkdir source; tar -xzf source.tar.gz -C source;\
 ln -sfn source/configs configs; python3 -m pip install --quiet --user uv;\
 python3 -m uv venv --quiet --clear --python 3.14 venv;\
 python3 -m uv pip install --quiet --python venv --reinstall-package fsl_jax \"./source[tpu]\""
}

do_run() {
  check_arguments
  kept_in_bucket || echo "tpu.sh: Without --workdir=gs://..., the run is lost with the TPU." >&2
  # The run inherits the lock, and holds it until it ends.
  on_workers "test -x venv/bin/fsl-jax || { echo Run tpu.sh install first. >&2; exit 1; };\
 exec 9>run.lock; flock -n 9 || { echo A run is going already. >&2; exit 1; };\
 rm -f run.status; (set +e; trap '' HUP;\
 venv/bin/fsl-jax $(quote "${arguments[@]}") --distributed & echo \$! >run.pid;\
 wait \$!; echo \$? >run.status) </dev/null >>run.log 2>&1 &\
 exec 9>&-; flock -w $wait run.lock true || exit 0;\
 test \$(cat run.status) = 0 || { tail -n 20 run.log >&2; exit 1; }"
}

# A process id counts only while the lock is held: afterwards it may be another process's.
do_logs() {
  on_workers "if flock -n run.lock true; then tail -n 40 run.log;\
 else tail -n 40 -f --pid=\$(cat run.pid) run.log; fi; flock run.lock true;\
 ! test -s run.status || grep -qx -e 0 -e 143 run.status"
}

do_stop() {
  on_workers "flock -n run.lock true || kill \$(cat run.pid); flock run.lock true"
}

do_delete() {
  tpu_vm delete "$name"
}

do_resume() {
  check_type
  check_arguments
  kept_in_bucket || die "resume needs the run's --workdir=gs://...: a new TPU has empty disks."
  # With no such TPU, or no access, describe fails. Then create says which it was.
  local state=PREEMPTED
  if $dry_run; then
    tpu_vm describe "$name" '--format=value(state)'
  else
    state=$(tpu_vm describe "$name" '--format=value(state)') || state=ABSENT
  fi
  case $state in
    READY) ;;
    ABSENT) do_create ;;
    PREEMPTED | TERMINATED)
      tpu_vm delete "$name" --quiet
      do_create
      ;;
    *) die "$name is $state. Try again when it is READY or PREEMPTED." ;;
  esac
  do_install
  do_run
}

command='' name='' zone='' project='' type='' runtime='' data='' own_agent='' wait=10 dry_run=false
create_flags=() arguments=()
while (($#)); do
  case $1 in
    -h | --help) usage && exit ;;
    --zone | --project | --type | --runtime | --data | --wait | --create-flag)
      (($# > 1)) || die "$1 needs a value."
      set -- "$1=$2" "${@:3}"
      continue
      ;;
    --zone=*) zone=${1#*=} ;;
    --project=*) project=${1#*=} ;;
    --type=*) type=${1#*=} ;;
    --runtime=*) runtime=${1#*=} ;;
    --data=*) data=${1#*=} ;;
    --wait=*) wait=${1#*=} ;;
    --create-flag=*) create_flags+=("${1#*=}") ;;
    --spot) create_flags+=(--spot) ;;
    --dry-run) dry_run=true ;;
    --) arguments=("${@:2}") && break ;;
    -*) die "There is no option $1. fsl-jax's own go after --." ;;
    *)
      [[ ! $name ]] || die "Unexpected $1. fsl-jax's arguments go after --."
      if [[ $command ]]; then name=$1; else command=$1; fi
      ;;
  esac
  shift
done

[[ $command ]] || { usage && exit 1; }
declare -F "do_$command" >/dev/null || die "There is no command $command. See --help."
[[ $name =~ ^[a-z][a-z0-9_-]*$ ]] || die "Name the TPU in lower-case letters, digits and hyphens."
[[ $zone ]] || die "Give the TPU's zone, such as --zone=us-central1-a."
[[ $wait =~ ^[0-9]+(\.[0-9]+)?$ ]] || die "--wait takes a number of seconds."
if [[ $data ]]; then
  data=${data/#\~\//$HOME/} # the shell leaves the tilde of --data=~/x alone
  [[ -e $data ]] || die "There is no $data."
  [[ $data == /* ]] || data=$PWD/$data
  [[ $data != *:* ]] || die "gcloud would take the colon in $data for a host's name. Rename it."
  data=${data%/}
fi
$dry_run || command -v gcloud >/dev/null || die "gcloud is not installed."
"do_$command"
