#!/usr/bin/env bash
# conda-forge's Prometheus comes without promtool, so it is unpacked from Debian's. Needs no root.
set -euo pipefail
source "$(dirname "$0")/debian_packages.sh"
prefix=$(realpath "$1")
if command -v promtool > /dev/null; then
  ln -sf "$(command -v promtool)" "$prefix/bin/promtool"
elif command -v apt-get > /dev/null; then
  start_scratch_apt
  # Debian 13 gives promtool a package of its own.
  scratch_apt download promtool 2> /dev/null || scratch_apt download prometheus
  unpack_downloads unpacked
  cp unpacked/usr/bin/promtool "$prefix/bin"
else
  echo "promtool is missing, and the tests of the alert rules need it on PATH" >&2
fi
