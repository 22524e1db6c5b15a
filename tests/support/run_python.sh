#!/usr/bin/env bash
# Runs files of tests that use harness.py. Usage: tests/support/run_python.sh PYTHON FILE...
# DEEPPIPE names a program to test in place of build/deeppipe.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

# shellcheck source=launch/mpi_env.sh
source launch/mpi_env.sh
DEEPPIPE=$(realpath "${DEEPPIPE:-build/deeppipe}")
export DEEPPIPE PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=tools:tools/benchmarks:tools/checks:tests/support
# Shared memory alone starts fastest.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader OMPI_MCA_hwloc_base_binding_policy=none
# After a rank has failed, mpirun would otherwise sleep between the signals that it sends.
export OMPI_MCA_odls_base_sigkill_timeout=0
exec "$1" tests/support/run_tests.py "${@:2}"
