#!/usr/bin/env bash
# Trains on a Cloud TPU slice (v4 to v6e) through a queued resource, and asks for a new one
# whenever it is pre-empted. Keep this script running, or start it again: it picks up its request.
#
#   launch/tpu-queued.sh --project P --zone Z --accelerator v5litepod-256 \
#     --runtime v2-alpha-tpuv5-lite --image IMAGE --out gs://BUCKET/RUN [--dry-run] \
#     -- CONFIG --data gs://BUCKET/DATA [more of `calm train`]
#
#   --capacity spot|reserved|on-demand   spot by default
#   --poll SECONDS                       between looks at the job, 60 by default
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

project='' zone='' accelerator='' runtime='' image='' out='' capacity=spot poll=60
parse_options "project zone accelerator runtime image out capacity poll" "$@"
require_count --poll "$poll"
require_buckets --out "$out" "${arguments[@]}"
[[ $capacity =~ ^(spot|reserved|on-demand)$ ]] || die "--capacity is spot, reserved or on-demand."

name=$(resource_name "$out")
bucket=${out#gs://}
bucket=gs://${bucket%%/*}
# Named apart from the run, since gcloud would read * and [ in its name as wildcards.
status_file=$bucket/.calm-launch/$name.status
resource=("$name" "--project=$project" "--zone=$zone")
queued=(gcloud compute tpus queued-resources)
training_command "$out"

startup=$(mktemp)
trap 'rm -f "$startup"' EXIT
cat >"$startup" <<SCRIPT
#!/bin/bash
$(quoted gcloud auth configure-docker "${image%%/*}" --quiet)
failures=0
while [ \$failures -lt 5 ]; do
  started=\$SECONDS
  $(quoted docker run --rm --privileged --net=host --stop-timeout=120 \
  --env "JAX_COMPILATION_CACHE_DIR=$bucket/.calm-launch/xla" "$image" "${command[@]}")
  status=\$?
  # Done, bad input or diverged. Anything else may be another host's restart.
  case \$status in 0 | 2 | 3) break ;; esac
  # Only failures in a row count, and a request to stop is none.
  if [ \$status = 143 ] || [ \$((SECONDS - started)) -gt 3600 ]; then failures=0; else failures=\$((failures + 1)); fi
  sleep $poll
done
echo \$status | $(quoted gcloud storage cp - "$status_file")
SCRIPT

request() {
  local flags=("--node-id=$name" "--accelerator-type=$accelerator" "--runtime-version=$runtime")
  [ "$capacity" = on-demand ] || flags+=("--$capacity")
  run "${queued[@]}" create "${resource[@]}" "${flags[@]}" \
    "--metadata-from-file=startup-script=$startup"
}

release() {
  run "${queued[@]}" delete "${resource[@]}" --force --quiet
}

state() {
  "${queued[@]}" describe "${resource[@]}" '--format=value(state.state)' 2>/dev/null
}

if $dry_run; then
  request
  printf '# with this startup script:\n%s\n' "$(cat "$startup")"
  printf '# It asks again after each pre-emption, and when the run has ended:\n'
  release
  exit 0
fi

if ! state >/dev/null; then
  gcloud storage rm "$status_file" 2>/dev/null || true # of an earlier launch, if there was one
  request
else
  echo "Watching $name, which exists already and keeps the arguments that it was started with."
fi
until status=$(gcloud storage cat "$status_file" 2>/dev/null); do
  # A failed call must not end the watch, and the next round repeats it.
  case $(state || echo MISSING) in
    SUSPENDED | FAILED) { release && request; } || true ;;
    MISSING) request || true ;;
  esac
  sleep "$poll"
done
release
echo "The run ended with status $status."
exit "$status"
