#!/usr/bin/env bash
# Tries this working tree on other systems than this machine's. Each is made afresh under build/systems/.
# Usage: tests/systems/run.sh [debian13 | ubuntu22.04 | conda]...    The default is all.
# The first two need root, and the last needs micromamba. KEEP=1 uses what an earlier run made.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

copy_tree() {
  mkdir -p "$1"
  git ls-files -z --cached --others --exclude-standard |
    tar --create --null --ignore-failed-read --files-from=- | tar --extract --directory="$1"
}

# Usage: make_root DEBOOTSTRAP_OPTIONS SUITE [MIRROR]    It has apt, and nothing that deeppipe needs.
make_root() {
  tools/setup.sh systems
  [[ -e $place/etc/os-release ]] || debootstrap --variant=minbase "$1" "$2" "$place" "${@:3}" | tail -1
  cp /etc/hosts /etc/resolv.conf "$place/etc/"
  # Installing a package must start no daemon.
  printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$place/usr/sbin/policy-rc.d"
  copy_tree "$place/deeppipe"
}

# Debian lacks Ubuntu's keys, so the first download relies on TLS. The root then has those keys.
make_ubuntu_root() {
  make_root --components=main,universe "$1" https://archive.ubuntu.com/ubuntu
  sed -i s/https:/http:/ "$place/etc/apt/sources.list"
}

# The tests make namespaces of their own, which the kernel refuses under a mere chroot. The
# kernel's settings are read-only, since some packages apply their own as they are installed.
in_root() {
  # shellcheck disable=SC2016
  unshare --mount --pid --fork --kill-child sh -ec '
    mount --bind "$0" "$0" && cd "$0"
    mount -t proc proc proc && mount --rbind /dev dev
    mount --bind -o ro proc/sys proc/sys && mount --bind -o ro /sys sys
    pivot_root . mnt && umount --lazy /mnt && cd /deeppipe
    exec env -i HOME=/root PATH=/usr/sbin:/usr/bin "$@"' "$place" "$@"
}

debian13() {
  make_root --components=main trixie
  in_root launch/demo.sh
  in_root tests/run.sh
  # This system has Open MPI 5, which ends its ranks in another way.
  in_root tests/cluster/run.sh test_slurm test_hosts
}

# Its compiler and libraries are too old, and the build has to say so.
ubuntu22.04() {
  make_ubuntu_root jammy
  in_root tools/build.sh 2>&1 | tee "$place.log" || true
  grep -q "deeppipe needs .* or later" "$place.log"
}

conda() {
  copy_tree "$place/deeppipe"
  [[ -d $place/env ]] || micromamba create --yes --quiet --prefix "$place/env" --file environment.yml
  micromamba run --prefix "$place/env" "$place/deeppipe/launch/demo.sh"
}

(($# > 0)) || set -- debian13 ubuntu22.04 conda
for system; do
  case $system in
    debian13 | ubuntu22.04 | conda) ;;
    *) echo "There is no system $system. See the top of $0." >&2 && exit 2 ;;
  esac
  place=$PWD/build/systems/$system
  [[ -n ${KEEP:-} ]] || rm -rf --one-file-system "$place"
  mkdir -p "$place"
  "$system"
  echo "== $system passed"
done
