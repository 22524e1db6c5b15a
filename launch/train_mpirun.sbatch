#!/usr/bin/env bash
# Trains under `mpirun` until the run is finished. It outlives a node, and requeues itself.
#   GPUs: sbatch train_mpirun.sbatch [key=value ...]
#   CPUs: sbatch --gres=none train_mpirun.sbatch [key=value ...]

# ---- Edit these lines, or set the variables when you submit. ----
#SBATCH --job-name=deeppipe
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --output=%x-%j.log
# The warning comes this many seconds before the time limit. It must cover a step and a save.
#SBATCH --signal=B:USR1@300
# These keep neighbouring stages on one node, and one log over all restarts.
#SBATCH --distribution=block
#SBATCH --requeue
#SBATCH --open-mode=append
# This keeps the allocation when one of its nodes is lost.
#SBATCH --no-kill

DEEPPIPE=${DEEPPIPE:-deeppipe}
CONFIG=${CONFIG:-config.txtpb}
DATA=${DATA:-data}
# Each task of an array needs a folder of its own.
RUN=${RUN:-run}${SLURM_ARRAY_TASK_ID:+-$SLURM_ARRAY_TASK_ID}
# How often the job comes back after a failure, provided that it gets further each time.
MAX_FAILURES=${MAX_FAILURES:-20}
# After a failure, a node counts as lost unless it answers within this many seconds.
NODE_TIMEOUT=${NODE_TIMEOUT:-60}
# Seconds that Open MPI 4 leaves the ranks between SIGTERM and SIGKILL, for a step and a save.
KILL_DELAY=${KILL_DELAY:-30}
# module load openmpi cuda nccl
# ---- Nothing below needs editing. ----

# SLURM runs a copy of this script, so train_job.sh is looked for beside the program too.
prefix=$(dirname "$(realpath "$(command -v "$DEEPPIPE")")")/..
# shellcheck source=launch/train_job.sh
PATH=$(dirname "$0"):$prefix/share/deeppipe/slurm:$prefix/launch:launch:. source train_job.sh || exit 2

export OMPI_MCA_odls_base_sigkill_timeout=$KILL_DELAY
mpirun=(mpirun --map-by slot --bind-to none)
# Open MPI 5 has no such delay, so neither it nor its daemons may see SLURM's SIGTERM.
if [[ $(mpirun --version) != *") "[1-4].* ]]; then
  mpirun=(env --block-signal=TERM PRTE_MCA_prte_launch_agent="env --block-signal=TERM prted" "${mpirun[@]}")
fi
train_and_requeue "${mpirun[@]}" -- "$@"
