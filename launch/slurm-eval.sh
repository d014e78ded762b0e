#!/usr/bin/env bash
# Evaluates several models as a Slurm job array, one GPU each. Result I goes to DIR/I-NAME.json,
# and one that exists is not computed again. `calm` must be on the PATH.
#
#   launch/slurm-eval.sh --models LIST --out DIR [--dry-run] -- --data INPUT [more of `calm eval`]
#
#   --models LIST   a text file with a model, or RUN/checkpoints/STEP, on each line
#   --time LIMIT    04:00:00 by default
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

models='' out='' time=04:00:00
parse_options "models out time" "$@"
[ -f "$models" ] || die "--models $models is not a file."
[[ $out != gs://* ]] || die "--out must be a folder on a shared file system."

list=() results=()
while IFS= read -r model || [ -n "$model" ]; do
  model=${model%$'\r'}
  model=${model#$'\xef\xbb\xbf'}
  [[ $model == *[![:space:]]* ]] || continue
  results+=("$out/${#list[@]}-$(resource_name "$model").json")
  list+=("$model")
  announce calm eval "$model" "${arguments[@]}" --json
done <"$models"
[ ${#list[@]} -gt 0 ] || die "--models $models names no model."

submit "#!/bin/bash
set -e
models=($(quoted "${list[@]}"))
results=($(quoted "${results[@]}"))
result=\${results[SLURM_ARRAY_TASK_ID]}
[ ! -e \"\$result\" ] || exit 0
$(quoted mkdir -p -- "$out")
calm eval \"\${models[SLURM_ARRAY_TASK_ID]}\" $(quoted "${arguments[@]}") --json >\"\$result.partial\"
mv -- \"\$result.partial\" \"\$result\"" \
  "--job-name=$(resource_name "$out")" "--array=0-$((${#list[@]} - 1))" "--time=$time" \
  --ntasks=1 --gpus=1 --cpus-per-task=8 --requeue
