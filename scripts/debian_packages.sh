# Sourced by the scripts that take a program from Debian's packages. Nothing here needs root:
# apt keeps its lists and downloads in a scratch folder, and the packages are only unpacked.

# Moves to a scratch folder, which is removed on exit, and fetches the lists of packages.
start_scratch_apt() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  mkdir -p lists/partial
  scratch_apt update
}

scratch_apt() {
  apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" \
    -o APT::Sandbox::User="$(id -un)" "$@"
}

# Unpacks every package that has been downloaded into the folder $1.
unpack_downloads() {
  for package in ./*.deb; do
    dpkg-deb --extract "$package" "$1"
  done
}
