#!/usr/bin/env bash
# Makes a corpus of documents from the manuals of Python, Linux and Perl, and from the dictionaries
# GCIDE and WordNet, as Debian ships them. Each keeps its own licence. Files are cut at 8 KiB.
# Usage: examples/recipes/debian_text.sh OUT    Every 1,000th part goes to OUT/valid, and the rest to OUT/train.
set -euo pipefail
# shellcheck source=examples/recipes/packages.sh
source "$(dirname "$0")/packages.sh"

unpack "$(dependency python3-doc 'python3\.[0-9]*-doc')" "$(dependency linux-doc 'linux-doc-[0-9.]*')" \
  perl-doc dict-gcide dict-wn
mkdir "$work/parts"
number=10000
while IFS= read -r file; do
  gzip -dcf "$file" | iconv -c -f UTF-8 -t UTF-8 >"$work/text" || true # A few bytes are not UTF-8.
  split --line-bytes=8K --suffix-length=3 --additional-suffix=.txt "$work/text" "$work/parts/$((++number))-"
done < <(find "$work/files" -type f \( -path '*/_sources/*.txt' -o -name '*.pod' -o -name '*.dict.dz' \) \
  ! -path '*/translations/*' | LC_ALL=C sort)
divide "$work/parts" 1000
