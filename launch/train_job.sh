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
is_running() {
  local state
  if ! patiently read_state; then
    say "job $job ends, because squeue does not say whether it was cancelled; submit it again"
  elif [[ $state != RUNNING ]]; then
    say "job $job is $state, so it is left to SLURM"
  else
    return 0
  fi
  return 1
}

requeue() {
  is_running || return 0
  patiently scontrol requeue "$job" || say "job $job could not be requeued; submit it again"
}

# Sets `nodes`, and `tasks` for each. SLURM writes the latter as "4(x2),3".
read_allocation() {
  local part i
  mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  tasks=()
  for part in ${SLURM_TASKS_PER_NODE//,/ }; do
    [[ $part =~ ^([0-9]+)(\(x([0-9]+)\))?$ ]]
    for ((i = 0; i < ${BASH_REMATCH[3]:-1}; ++i)); do tasks+=("${BASH_REMATCH[1]}"); done
  done
}

# SLURM may take minutes to notice a lost node, so each is asked to run a command. One that does not
# loses its tasks, and joins `lost`.
find_lost_nodes() {
  local i probes=()
  lost=()
  for i in "${!nodes[@]}"; do
    ((tasks[i] > 0)) || continue
    timeout --signal=KILL "${NODE_TIMEOUT:-60}" srun --overlap --mpi=none --nodes=1 --ntasks=1 \
      --nodelist="${nodes[i]}" true </dev/null &>/dev/null &
    probes[i]=$!
  done
  for i in "${!probes[@]}"; do
    wait "${probes[i]}" 2>/dev/null || { lost+=("${nodes[i]}") && tasks[i]=0; }
  done
}

# Describes the nodes that are left as SLURM would a smaller job, which is what both launchers read.
# The run keeps its replicas, and so its bits. It fails if there is not a rank for each of them.
use_what_is_left() {
  local i share ranks=0 replicas used=() shares=()
  replicas=$(sed -n 's/^ *data_parallel: *//p' "$RUN/config.txtpb" 2>/dev/null)
  for share in "${tasks[@]}"; do ((ranks += share)); done
  ((ranks -= ranks % ${replicas:-1}))
  export SLURM_NTASKS=$ranks SLURM_NPROCS=$ranks
  for i in "${!nodes[@]}"; do
    ((share = tasks[i] < ranks ? tasks[i] : ranks)) || continue
    used+=("${nodes[i]}") shares+=("$share")
    ((ranks -= share))
  done
  local IFS=,
  export SLURM_JOB_NODELIST="${used[*]}" SLURM_NODELIST="${used[*]}" SLURM_TASKS_PER_NODE="${shares[*]}"
  export SLURM_JOB_NUM_NODES=${#used[@]} SLURM_NNODES=${#used[@]}
  # The step that failed holds its share until SLURM has given up on a lost node.
  export SLURM_OVERLAP=1
  ((SLURM_NTASKS > 0))
}

# Whether the run has got further than at its last failure, of which `failures` has the steps.
got_further() {
  steps=0 failures=(0)
  [[ ! -f $RUN/metrics.jsonl ]] || steps=$(wc -l <"$RUN/metrics.jsonl")
  [[ ! -f $record ]] || mapfile -t -O 1 failures <"$record"
  ((steps > failures[-1]))
}

# Usage: run_ranks LAUNCHER... -- KEY=VALUE...    It sets `status` to that of the ranks.
run_ranks() {
  local launcher=()
  while [[ $1 != -- ]]; do launcher+=("$1") && shift; done
  shift
  [[ ${launcher[0]} != srun ]] || ! $went_on || launcher+=(--nodelist="$SLURM_JOB_NODELIST")
  # Launchers kill the other ranks after any status but 0, so a clean stop's status goes by a file.
  : >"$status_file"
  # shellcheck disable=SC2016
  local rank='trap : USR1 TERM; "$@"; status=$?
    ((status == 75 || status == 2)) || exit $status
    ((${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID} > 0)) || echo $status >"$0" || exit $status'
  "${launcher[@]}" bash -c "$rank" "$status_file" \
    "$DEEPPIPE" train --config="$CONFIG" --data="$DATA" --out="$RUN" "$@" &
  pid=$!
  # A trapped signal ends a wait early.
  while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done
  wait "$pid"
  status=$?
  [[ ! -s $status_file ]] || status=$(<"$status_file")
}

# A lost rank or node is worth another try. A fault that comes back at the same step is not, though
# other nodes may not have it.
recovers() {
  local record=$RUN/logs/job-$job.failures steps failures lost
  is_running || return 1
  $warned || find_lost_nodes
  if $warned; then
    # Without a checkpoint, a job would come back to its first step for ever.
    if compgen -G "$RUN/checkpoints/step-*" >/dev/null; then
      requeue
    else
      say "job $job is not requeued, because it saved nothing before its time was up"
    fi
  elif ! got_further && ((${#lost[@]} == 0)); then
    say "job $job got no further than before"
    if $went_on; then requeue; else say "job $job is not requeued"; fi
  elif ((${#failures[@]} > MAX_FAILURES)); then
    say "job $job ends, because it has already come back from $MAX_FAILURES failure(s)"
  else
    mkdir -p "$RUN/logs" && echo "$steps" >>"$record"
    ((${#lost[@]} == 0)) || say "job $job has lost ${lost[*]}"
    use_what_is_left && say "job $job goes on with $SLURM_NTASKS rank(s) on $SLURM_JOB_NODELIST" && return
    say "job $job has fewer ranks left than the run has replicas"
    requeue
  fi
  return 1
}

# Usage: train_and_requeue LAUNCHER... -- KEY=VALUE...    It returns the status of the ranks.
train_and_requeue() {
  local pid status nodes tasks warned=false went_on=false
  # Launchers pass SIGUSR1 on and wait, where SIGTERM would have them kill the ranks.
  trap 'warned=true; kill -USR1 "$pid" 2>/dev/null' USR1 TERM
  status_file=$(mktemp "$PWD/.deeppipe-status.XXXXXX" 2>/dev/null || mktemp)
  trap 'rm -f "$status_file"' EXIT
  read_allocation
  while true; do
    run_ranks "$@"
    if ((status == 2)) && $went_on; then
      say "the run does not suit what is left of job $job"
      requeue
    elif ((status == 75)); then
      requeue
    elif ((status != 0 && status != 2)) && recovers; then
      went_on=true
      continue
    fi
    break
  done
  return "$status"
}
