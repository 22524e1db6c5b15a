#!/usr/bin/env bash
# Runs the linters on the given folders, or on the whole tree. clang-tidy needs a built build/.
# Usage: tools/lint.sh [FOLDER...]    DEEPPIPE_VENV names a Python environment to use for .venv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tools/setup.sh lint
[[ -n ${DEEPPIPE_VENV:-} ]] || tools/venv.sh peer
bin=${DEEPPIPE_VENV:-.venv}/bin
folders=("${@:-.}")
failed=()

# check REGEX COMMAND...: runs the command on the files whose paths match, if there are any.
check() {
  local files
  mapfile -t files < <(git ls-files --cached --others --exclude-standard -- "${folders[@]}" |
    grep -E "$1" | sort -u)
  ((${#files[@]} == 0)) || "${@:2}" "${files[@]}" || failed+=("${*:2:2}")
}

cxx='\.(cc|h|cu|cuh)$'
check "$cxx" clang-format --dry-run --Werror
check "$cxx" python3 tools/checks/includes.py
check '\.(sh|bash|sbatch)$|^\.ci/run$' shellcheck --external-sources
check '\.py$' "$bin/ruff" check --quiet
check '\.py$' "$bin/ruff" format --quiet --diff
check '^(tools|launch)/.*\.py$' "$bin/mypy" --no-error-summary
check '\.(cc|cu)$' python3 tools/checks/tidy.py

if ((${#failed[@]} > 0)); then
  printf 'lint: failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
