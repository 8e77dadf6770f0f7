#!/usr/bin/env bash
# conda-forge's Prometheus comes without promtool, so it is unpacked from Debian's. Needs no root.
set -euo pipefail
prefix=$(realpath "$1")
if command -v promtool > /dev/null; then
  ln -sf "$(command -v promtool)" "$prefix/bin/promtool"
elif command -v apt-get > /dev/null; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  mkdir -p lists/partial
  apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  # Debian 13 gives promtool a package of its own.
  "${apt[@]}" download promtool 2> /dev/null || "${apt[@]}" download prometheus
  dpkg-deb --extract ./*.deb unpacked
  cp unpacked/usr/bin/promtool "$prefix/bin"
else
  echo "promtool is missing, and the tests of the alert rules need it on PATH" >&2
fi
