# shellcheck shell=bash
# Sourced by the scripts that pack the program for another machine.

# bundle_licence DEBIAN_PACKAGE FOLDER: copies it, if this machine has it.
bundle_licence() {
  if [[ -f /usr/share/doc/$1/copyright ]]; then
    install -D -m 644 "/usr/share/doc/$1/copyright" "$2/licences/$1"
  fi
}

# bundle_library NAME PATH FOLDER: copies it, and its licence where dpkg knows one.
bundle_library() {
  local path package
  path=$(realpath "$2")
  install -D -m 644 "$path" "$3/$1"
  package=$(dpkg-query --search "*${path#/usr}" 2>/dev/null | head -n 1 | cut -d: -f1) || true
  bundle_licence "$package" "$3"
}

# bundle_libraries PROGRAM FOLDER
# Copies the shared libraries that PROGRAM starts with into FOLDER. glibc and the GPU's driver belong
# to the other machine, and stay out.
bundle_libraries() {
  local program=$1 folder=$2 listing name path
  local system='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|cuda))\.so'
  listing=$(ldd "$program")
  if grep 'not found' <<<"$listing" >&2; then return 1; fi
  while read -r name _ path; do
    [[ $name =~ $system || -e $folder/$name ]] || bundle_library "$name" "${path% (*}" "$folder"
  done < <(grep ' => ' <<<"$listing")
}
