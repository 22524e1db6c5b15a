# shellcheck shell=bash
# For the recipes that make a corpus from Debian's or Ubuntu's packages. It checks the folder that the
# recipe is to write, and sets `out` to that, and `work` to a temporary one.

out=${1:?give the folder to write}
if [[ -e $out/train || -e $out/valid ]]; then
  echo "$out already has train or valid; remove them, or give another folder" >&2
  exit 2
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Packages are only unpacked, with lists of its own, so this needs no root and changes nothing.
mkdir -p "$work/lists/partial"
apt=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o APT::Sandbox::User=root -o Acquire::Retries=3)
# One unreachable source fails the update, though the others may have the packages.
apt-get "${apt[@]}" update || true

# Prints the packages that match a pattern, among those that another depends on.
dependency() { apt-cache "${apt[@]}" depends "$1" | grep -o "$2" | sort -u; }

# Unpacks the packages into $work/files.
unpack() {
  (cd "$work" && apt-get "${apt[@]}" download "$@")
  for file in "$work"/*.deb; do dpkg-deb --extract "$file" "$work/files"; done
}

# Copies every N-th text file of a folder to $out/valid, and the rest to $out/train.
divide() {
  local count=0 file subset
  mkdir -p "$out/train" "$out/valid"
  while IFS= read -r file; do
    subset=train
    ((++count % $2 != 0)) || subset=valid
    cp "$1/$file" "$out/$subset/${file//\//-}"
  done < <(find "$1" -name '*.txt' -printf '%P\n' | LC_ALL=C sort)
  echo "Copied $count documents to $out" >&2
}
