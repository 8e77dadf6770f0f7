#!/usr/bin/env bash
# The tests of the page drive Chromium, which conda-forge lacks. One on PATH is used, or else
# Debian's is unpacked with the libraries that this system does not have. Needs no root.
set -euo pipefail
source "$(dirname "$0")/debian_packages.sh"
prefix=$(realpath "$1")
launcher=$prefix/bin/chromium

for name in chromium chromium-browser google-chrome; do
  if command -v "$name" > /dev/null; then
    ln -sf "$(command -v "$name")" "$launcher"
    exit
  fi
done
# Ubuntu has apt too, but its Chromium package only installs a snap.
if ! grep -qsx ID=debian /etc/os-release; then
  echo "chromium is missing, and the tests of the page need it on PATH" >&2
  exit
fi

start_scratch_apt
missing=$(scratch_apt install --simulate --no-install-recommends chromium fonts-dejavu-core \
  | awk '$1 == "Inst" {print $2}')
scratch_apt download $missing
unpack_downloads "$prefix/chromium"

# The launcher is written last, so that `make tools` tries again after a failure above.
rm -f "$launcher"
cat > "$launcher" <<'END'
#!/bin/sh
usr=$(dirname "$(realpath "$0")")/../chromium/usr
libraries=$(echo "$usr"/lib/*-linux-gnu)
export LD_LIBRARY_PATH="$libraries:$libraries/pulseaudio:$usr/lib/chromium"
export XDG_DATA_DIRS="$usr/share:/usr/share"  # For the fonts.
exec "$usr/lib/chromium/chromium" "$@"
END
chmod +x "$launcher"
