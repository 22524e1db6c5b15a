#!/usr/bin/env bash
# Installs what is missing, builds, and runs the tests. Arguments go to ctest: `tests/run.sh -R data`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tools/build.sh --for-tests all
# shellcheck source=launch/mpi_env.sh
source launch/mpi_env.sh
# Most tests spend half of their time waiting for programs to start and stop.
ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error "$@"
