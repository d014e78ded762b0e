# shellcheck shell=bash
# Shared by the launchers. Whatever a user types reaches other shells only through `quoted`.

die() {
  printf 'Error: %s\n' "$1" >&2
  exit 2
}

quoted() {
  local words
  printf -v words '%q ' "$@"
  printf '%s' "${words% }"
}

# Reads `--key value` into the variable of that name, for the keys given as the first argument.
# An empty variable is a required option, unless `optional` lists its key. What follows `--` goes
# into `arguments`, and the names after each --env into `variables`.
parse_options() {
  local keys=" $1 " key
  shift
  dry_run=false variables=()
  while [ $# -gt 0 ] && [ "$1" != -- ]; do
    key=${1#--}
    if [ "$1" = --dry-run ]; then
      dry_run=true
      shift
    elif [ "$1" = --help ] || [ "$1" = -h ]; then
      sed -n '2,/^set /s/^# \{0,1\}//p' "$0"
      exit 0
    elif [[ $1 == --env && $keys == *" env "* && $# -gt 1 ]]; then
      # Only the name is given, so that a secret is in no command line and no history.
      [[ $2 =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || die "--env takes the name of an exported variable."
      [[ -n ${!2:-} && ${!2} != *$'\n'* ]] || die "--env $2: export it first, as one line."
      variables+=("$2")
      shift 2
    elif [[ $1 == --* && $key != *" "* && $keys == *" $key "* && $# -gt 1 ]]; then
      printf -v "${key//-/_}" '%s' "$2"
      shift 2
    else
      die "cannot read the option $1. See $0 --help."
    fi
  done
  arguments=("${@:2}")
  for key in $keys; do
    local variable=${key//-/_}
    [[ -n ${!variable:-} || " env ${optional:-} " == *" $key "* ]] || die "--$key is required. See $0 --help."
  done
  [ ${#arguments[@]} -gt 0 ] || die "give calm's arguments after --. See $0 --help."
}

require_count() {
  [[ $2 =~ ^[1-9][0-9]{0,5}$ ]] || die "$1 must be a whole number above 0, not $2."
}

# A pod's hosts share no disk, and finding that out there costs a wait for the pod.
require_buckets() {
  local previous='' word
  for word in "$@"; do
    [[ $word != --*=* ]] || { previous=${word%%=*} word=${word#*=}; }
    if [[ $previous =~ ^--(out|data|autoencoder)$ && ! $word =~ ^(gs://|tfds:). ]]; then
      die "$previous must be in a bucket (gs://…), not $word."
    fi
    previous=$word
  done
}

# A run's name may be any text. A cloud resource's may not, so it gets the plain part and a checksum.
# The second argument is the most characters of the plain part. The rest takes up to 16.
resource_name() {
  local plain sum
  plain=$(printf '%s' "$1" | LC_ALL=C tr '[:upper:]' '[:lower:]' | LC_ALL=C tr -cs 'a-z0-9' '-')
  plain=${plain#-}
  plain=${plain:0:${2:-18}}
  sum=$(printf '%s' "$1" | cksum)
  printf 'calm-%s-%s' "${plain%-}" "${sum%% *}"
}

refuse_second_out() {
  local word
  for word in "${arguments[@]}"; do
    [[ $word != --out && $word != --out=* ]] || die "give --out before the --, and only there."
  done
}

# Sets `command` to what every worker of a study runs, before its --shard.
study_command() {
  refuse_second_out
  command=(calm study "${arguments[@]}" --out "$1")
  announce "${command[@]}"
}

# Sets `command` to what every process of a training job runs.
training_command() {
  refuse_second_out
  command=(calm train "${arguments[@]}" --out "$1" --distributed)
  announce "${command[@]}"
  ! $dry_run || check_config
}

# A preset's keys are checked here, and not after a wait for the machines.
check_config() {
  local word previous='' config=() program=calm mesh='' layout=(--topology h100-1)
  for word in "${arguments[@]}"; do
    [[ $word == -* || ($previous == --* && $previous != *=*) ]] || config+=("$word")
    [[ $word != --init && $word != --init=* ]] || { echo "# Not checked: --init decides the keys."; return; }
    [[ $previous != --mesh ]] || mesh=$word
    [[ $word != --mesh=* ]] || mesh=${word#*=}
    [[ $previous != --batch-size ]] || config+=("batch_size=$word")
    previous=$word
  done
  if [[ -n $mesh && ${accelerator:-} == v[456]* ]]; then
    layout=(--topology "${slices:-1}x$accelerator" --mesh "$mesh")
  fi
  if ! command -v "$program" >/dev/null; then
    echo "# Not checked: the config, since calm is not on the PATH."
  elif [[ ${config[0]:-} == gs://* ]]; then
    echo "# Not checked: the config, which is in a bucket."
  else
    config[0]=${config[0]/#\/configs\//$(dirname "$0")/configs/}
    "$program" plan "${config[@]}" "${layout[@]}" >/dev/null || exit 2
  fi
}

# Prints NAME=VALUE for each of `variables`, as `docker run --env-file` reads them.
variable_lines() {
  local name
  for name in ${variables[@]+"${variables[@]}"}; do
    if $dry_run; then printf '%s=***\n' "$name"; else printf '%s=%s\n' "$name" "${!name}"; fi
  done
}

announce() {
  printf '# Each process runs: %s\n' "$(quoted "$@")"
}

# Runs a command, or in a dry run prints it.
run() {
  if $dry_run; then printf '%s\n' "$(quoted "$@")"; else "$@"; fi
}

# Gives sbatch the job script in the first argument.
submit() {
  local script=$1
  shift
  run sbatch "$@" <<<"$script"
  if $dry_run; then printf '# with this script:\n%s\n' "$script"; fi
}
