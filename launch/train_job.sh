# shellcheck shell=bash
# What the two training scripts share. They source it, and call `train_and_requeue`.

# The last task of an array has the whole array's id, so a task goes by its full name.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

say() { echo "deeppipe: $*" >&2; }

# A busy controller times out, so a request is tried for about two minutes.
patiently() {
  local pause
  for pause in 1 2 4 8 15 30 60; do
    "$@" && return
    sleep "$pause"
  done
  "$@"
}

# Sets `state`. The user's own filters for squeue could hide the job.
read_state() {
  unset "${!SQUEUE_@}"
  state=$(squeue --noheader --job="$job" --format=%T) && [[ -n $state ]]
}

# A job that was cancelled or pre-empted is no longer RUNNING, and is SLURM's to requeue or not.
requeue() {
  local state
  if ! patiently read_state; then
    say "job $job is not requeued, because squeue does not say whether it was cancelled; submit it again"
  elif [[ $state != RUNNING ]]; then
    say "job $job is $state, so it is left to SLURM"
  elif ! patiently scontrol requeue "$job"; then
    say "job $job could not be requeued; submit it again"
  fi
}

# A lost rank is worth another try. A fault that comes back at the same step is not.
deserves_another_try() {
  local record=$RUN/logs/job-$job.failures steps=0 failures=()
  [[ ! -f $RUN/metrics.jsonl ]] || steps=$(wc -l <"$RUN/metrics.jsonl")
  [[ ! -f $record ]] || mapfile -t failures <"$record"
  local count=${#failures[@]}
  if ((steps <= (count > 0 ? failures[count - 1] : 0))); then
    say "job $job is not requeued, because it got no further than before"
  elif ((count >= MAX_FAILURES)); then
    say "job $job is not requeued, because it has already come back from $count failure(s)"
  else
    echo "$steps" >>"$record"
    return
  fi
  return 1
}

# Usage: train_and_requeue LAUNCHER... -- KEY=VALUE...    It returns the status of the ranks.
train_and_requeue() {
  local launcher=() pid status warned=false
  while [[ $1 != -- ]]; do launcher+=("$1") && shift; done
  shift
  # Launchers pass SIGUSR1 on and wait, where SIGTERM would have them kill the ranks.
  trap 'warned=true; kill -USR1 "$pid" 2>/dev/null' USR1 TERM

  # They also kill the other ranks after any status but 0, so a clean stop's status goes by a file.
  status_file=$(mktemp "$PWD/.deeppipe-status.XXXXXX" 2>/dev/null || mktemp)
  trap 'rm -f "$status_file"' EXIT
  # shellcheck disable=SC2016
  local rank='trap : USR1 TERM; "$@"; status=$?
    ((status == 75 || status == 2)) || exit $status
    ((${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID} > 0)) || echo $status >"$0" || exit $status'
  "${launcher[@]}" bash -c "$rank" "$status_file" \
    "$DEEPPIPE" train --config="$CONFIG" --data="$DATA" --out="$RUN" "$@" &
  pid=$!
  # A trapped signal ends a wait early.
  while kill -0 $pid 2>/dev/null; do wait $pid; done
  wait $pid
  status=$?
  [[ ! -s $status_file ]] || status=$(<"$status_file")

  # Without a checkpoint, a job would come back to its first step for ever.
  compgen -G "$RUN/checkpoints/step-*" >/dev/null || warned=false
  if ((status != 0 && status != 2)) && { ((status == 75)) || $warned || deserves_another_try; }; then
    requeue
  fi
  return "$status"
}
