#!/usr/bin/env bash
# Spreads a study's cells over a Slurm job array, one GPU each. Every worker writes the report when
# it ends, so the last one's is whole. `calm` must be on the PATH.
#
#   launch/slurm-study.sh --workers 8 --out DIR [--dry-run] -- STUDY [more of `calm study`]
#
#   --out DIR       on a shared file system that has file locks
#   --time LIMIT    04:00:00 by default
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

workers='' out='' time=04:00:00
parse_options "workers out time" "$@"
require_count --workers "$workers"
study_command "$out"

submit "#!/bin/bash
$(quoted "${command[@]}") --shard \"\$SLURM_ARRAY_TASK_ID/$workers\"" \
  "--job-name=$(resource_name "$out")" "--array=0-$((workers - 1))" "--time=$time" \
  --ntasks=1 --gpus=1 --cpus-per-task=8 --requeue
