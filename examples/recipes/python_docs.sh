#!/usr/bin/env bash
# Makes a small corpus of documents, from the sources of Python's documentation as Debian and Ubuntu
# ship them. That text is the Python Software Foundation's, under the PSF License.
# Usage: examples/recipes/python_docs.sh OUT    Every 20th file goes to OUT/valid, and the rest to OUT/train.
set -euo pipefail

out=${1:?give the folder to write}
if [[ -e $out/train || -e $out/valid ]]; then
  echo "$out already has train or valid; remove them, or give another folder" >&2
  exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The package is only unpacked, with lists of its own, so this needs no root and changes nothing.
mkdir -p "$work/lists/partial"
apt=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o APT::Sandbox::User=root -o Acquire::Retries=3)
# One unreachable source fails the update, though the others may have the package.
apt-get "${apt[@]}" update || true
package=$(apt-cache "${apt[@]}" depends python3-doc | grep -o 'python3\.[0-9]*-doc' | sort -u)
(cd "$work" && apt-get "${apt[@]}" download "$package")
dpkg-deb --extract "$work"/*.deb "$work/files"

sources=$(echo "$work"/files/usr/share/doc/python3.*/html/_sources | cut -d' ' -f1)
mkdir -p "$out/train" "$out/valid"
count=0
while IFS= read -r file; do
  subset=train
  ((++count % 20 != 0)) || subset=valid
  cp "$sources/$file" "$out/$subset/${file//\//-}"
done < <(find "$sources" -name '*.txt' -printf '%P\n' | LC_ALL=C sort)
echo "Copied $count documents of $package to $out" >&2
