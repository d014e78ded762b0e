#!/usr/bin/env bash
# Spreads a study's cells over this machine's GPUs, and then prints the whole result.
#
#   launch/gpus-study.sh --gpus 0,1,2,3 --out DIR [--dry-run] -- STUDY [more of `calm study`]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

gpus='' out=''
parse_options "gpus out" "$@"
[[ $gpus =~ ^[[:alnum:]-]+(,[[:alnum:]-]+)*$ ]] || die "--gpus is a list such as 0,1, not $gpus."
IFS=, read -ra devices <<<"$gpus"
study_command "$out"
if $dry_run; then exit; fi

workers=()
trap 'kill "${workers[@]}"; exit 143' INT TERM
for i in "${!devices[@]}"; do
  CUDA_VISIBLE_DEVICES=${devices[i]} "${command[@]}" --shard "$i/${#devices[@]}" >/dev/null &
  workers+=($!)
done
wait
trap - INT TERM
CUDA_VISIBLE_DEVICES=${devices[0]} exec "${command[@]}"
