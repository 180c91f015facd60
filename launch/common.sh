# shellcheck shell=bash
# What tpu.sh and slurm.sh share.

die() {
  echo "${0##*/}: $1" >&2
  exit 1
}

# Words as text that another shell reads back as the same words.
quote() {
  local word text='' apostrophe="'\\''"
  for word; do
    if [[ ! $word =~ ^[A-Za-z0-9_./:,=@%+-]+$ ]]; then
      word=\'${word//\'/"$apostrophe"}\'
    fi
    text+=" $word"
  done
  printf '%s' "${text# }"
}

# Only these commands of fsl-jax can join a job of several processes.
check_verb() {
  case $1 in
    -* | train | eval | sweep) ;;
    *) die "Only train, eval and sweep run on a cluster. Run fsl-jax $1 by itself." ;;
  esac
}
