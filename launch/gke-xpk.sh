#!/usr/bin/env bash
# Trains on TPUs in a GKE cluster that XPK made. The JobSet restarts after a pre-emption.
#
#   launch/gke-xpk.sh --project P --zone Z --cluster C --accelerator v5litepod-256 \
#     --image IMAGE --out gs://BUCKET/RUN [--dry-run] \
#     -- CONFIG --data gs://BUCKET/DATA [more of `calm train`]
#
#   --slices N         1 by default
#   --max-restarts N   100 by default
#   --env NAME         passes an exported variable, such as HF_TOKEN. Repeat it. Whoever may read
#                      the workload can read its value
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

project='' zone='' cluster='' accelerator='' image='' out='' slices=1 max_restarts=100
parse_options "project zone cluster accelerator image out slices max-restarts env" "$@"
require_count --slices "$slices"
require_count --max-restarts "$max_restarts"
require_buckets --out "$out" "${arguments[@]}"

bucket=${out#gs://}
training_command "$out"
settings=("--env=JAX_COMPILATION_CACHE_DIR=gs://${bucket%%/*}/.calm-launch/xla")
if [ ${#variables[@]} -gt 0 ]; then # XPK takes either flags or a file
  file=$(mktemp)
  trap 'rm -f "$file"' EXIT
  { printf '%s\n' "${settings[0]#--env=}" && variable_lines; } >"$file"
  settings=("--env-file=$file")
fi
workload=$(resource_name "$out" 12) # under super-slicing, XPK takes at most 28 characters
# `exec` lets SIGTERM reach calm. XPK restarts on statuses above 126 by itself; 1 is added for a
# host whose peer was pre-empted.
run xpk workload create "--workload=$workload" \
  "--project=$project" "--zone=$zone" "--cluster=$cluster" \
  "--tpu-type=$accelerator" "--num-slices=$slices" "--docker-image=$image" \
  "--max-restarts=$max_restarts" --restart-on-exit-codes=1 --termination-grace-period-seconds=120 \
  "${settings[@]}" \
  "--command=exec $(quoted "${command[@]}")"
