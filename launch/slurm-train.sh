#!/usr/bin/env bash
# Trains on GPUs under Slurm, one process for each. The job is queued again after a pre-emption,
# and saves and queues itself again shortly before its time limit. `calm` must be on the PATH.
#
#   launch/slurm-train.sh --nodes 2 --out RUN [--dry-run] -- CONFIG --data DIR [more of `calm train`]
#
#   --gpus-per-node N   8 by default
#   --cpus-per-gpu N    8 by default
#   --time LIMIT        24:00:00 by default
#
# Set SBATCH_PARTITION, SBATCH_ACCOUNT, SBATCH_MEM_PER_NODE and the like in the environment.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

nodes=1 gpus_per_node=8 cpus_per_gpu=8 time=24:00:00 out=''
parse_options "nodes gpus-per-node cpus-per-gpu time out" "$@"
require_count --cpus-per-gpu "$cpus_per_gpu"
require_count --nodes "$nodes"
require_count --gpus-per-node "$gpus_per_node"

training_command "$out"
# The GPUs are asked for by node: --gpus-per-task would hide each one's neighbours from NCCL.
submit "#!/bin/bash
$(quoted srun "--cpus-per-task=$cpus_per_gpu" "${command[@]}")
status=\$?
[ \$status != 143 ] || scontrol requeue \"\$SLURM_JOB_ID\"
exit \$status" \
  "--job-name=$(resource_name "$out")" "--nodes=$nodes" "--time=$time" \
  "--ntasks-per-node=$gpus_per_node" "--gpus-per-node=$gpus_per_node" \
  "--cpus-per-task=$cpus_per_gpu" --requeue --signal=TERM@300 --open-mode=append --dependency=singleton
