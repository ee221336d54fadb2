# shellcheck shell=bash
# Sourced after dependencies.sh.

# need_arm_root FOLDER: unpacks the arm64 builds of the project's libraries there. apt keeps its
# state in a folder of its own, so this machine's packages and architectures stay as they are.
need_arm_root() {
  local root=$1 package libraries=()
  for package in "${BUILD_PACKAGES[@]}"; do
    [[ $package != *lib* && $package != *-dev ]] || libraries+=("$package")
  done
  [[ -f $root/packages && $(<"$root/packages") == "${libraries[*]}" ]] && return

  echo "Unpacking the libraries for Arm into $root"
  local state=$root/apt link
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
    -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$root"
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  if ! "${apt[@]}" update ||
    ! "${apt[@]}" install --download-only --no-install-recommends "${libraries[@]}"; then
    echo "error: apt's sources must offer arm64, as Debian's do and Ubuntu's usual ones do not" >&2
    return 1
  fi
  for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  rm -r "$state"

  # An absolute link would lead to this machine's libraries.
  while IFS= read -r link; do
    ln -sfnr "$root$(readlink "$link")" "$link"
  done < <(find "$root" -type l -lname '/*')
  # Faiss names BLAS and LAPACK by absolute paths, of links that only an installation makes.
  local folder=/usr/lib/aarch64-linux-gnu
  ln -sr "$root$folder"/{blas/libblas,lapack/liblapack}.so* "$root$folder"
  sed -i "s|\([\";]\)$folder|\1\${CMAKE_SYSROOT}$folder|g" "$root$folder"/cmake/faiss/*.cmake
  echo "${libraries[*]}" >"$root/packages"
}
