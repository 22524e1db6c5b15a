#!/usr/bin/env bash
# Runs the slow tests against real launchers, on a private cluster of two hosts. It needs root or sudo.
# Usage: tests/cluster/run.sh [test_slurm | test_hosts | test_soak | any name that unittest takes]
# DEEPPIPE names a program to test in place of building one. SOAK_FAULTS and SOAK_SEED set the soak.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

if [[ ${1:-} != --inside ]]; then
  tools/setup.sh cluster
  [[ -n ${DEEPPIPE:-} ]] || tools/build.sh
  as_root=()
  ((EUID == 0)) || as_root=(sudo "--preserve-env=DEEPPIPE,SOAK_FAULTS,SOAK_SEED")
  # Nothing in these namespaces can reach another machine, or outlive the tests.
  exec "${as_root[@]}" unshare --net --uts --ipc --pid --mount-proc --kill-child \
    tests/cluster/run.sh --inside "$@"
fi
shift

DEEPPIPE=$(realpath "${DEEPPIPE:-build/deeppipe}")
TMPDIR=$(mktemp -d)
trap 'rm -rf "$TMPDIR"' EXIT
export DEEPPIPE TMPDIR PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=$PWD/tools/checks:$PWD/tests/support:$PWD/tests/cluster
# Killed ranks leave their shared memory behind.
mount -t tmpfs tmpfs /dev/shm
printf '127.0.0.1 localhost\n192.0.2.1 node1\n192.0.2.2 node2\n' >"$TMPDIR/hosts"
mount --bind "$TMPDIR/hosts" /etc/hosts

# This shell is node1, and a process that only sleeps holds node2.
hostname node1
unshare --net --uts sh -c 'hostname node2 && exec sleep infinity' &
export NODE2_PID=$!
until [[ $(nsenter --target $NODE2_PID --uts hostname) == node2 ]]; do sleep 0.05; done
ip link add name wire type veth peer name wire netns $NODE2_PID
for number in 1 2; do
  tests/cluster/on_host.sh node$number \
    "ip address add 192.0.2.$number/24 dev wire && ip link set lo up && ip link set wire up"
done

# shellcheck source=launch/mpi_env.sh
source launch/mpi_env.sh
# The two hosts share this machine's cores.
export OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp
(($# > 0)) || set -- test_slurm test_hosts test_soak
python3 tests/support/run_tests.py --verbose "$@"
