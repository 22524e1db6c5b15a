#!/usr/bin/env bash
# Makes a small corpus of documents, from the sources of Python's documentation as Debian and Ubuntu
# ship them. That text is the Python Software Foundation's, under the PSF License.
# Usage: examples/recipes/python_docs.sh OUT    Every 20th file goes to OUT/valid, and the rest to OUT/train.
set -euo pipefail
# shellcheck source=examples/recipes/packages.sh
source "$(dirname "$0")/packages.sh"

unpack "$(dependency python3-doc 'python3\.[0-9]*-doc')"
divide "$(echo "$work"/files/usr/share/doc/python3.*/html/_sources | cut -d' ' -f1)" 20
