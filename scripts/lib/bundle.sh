# shellcheck shell=bash
# Sourced by the scripts that pack the program for another machine.

# bundle_libraries PROGRAM FOLDER
# Copies the shared libraries that PROGRAM starts with into FOLDER, and their licences, where dpkg
# knows them, into FOLDER/licences. glibc and the GPU's driver belong to the machine, and stay out.
bundle_libraries() {
  local listing name path package
  local system='^(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|cuda))\.so'
  listing=$(ldd "$1")
  if grep 'not found' <<<"$listing" >&2; then return 1; fi
  mkdir -p "$2/licences"
  while read -r name _ path; do
    [[ $name =~ $system ]] && continue
    path=$(realpath "${path% (*}")
    install -m 644 "$path" "$2/$name"
    package=$(dpkg-query --search "*/${path##*/}" 2>/dev/null | head -n 1 | cut -d: -f1) || true
    if [[ -f /usr/share/doc/$package/copyright ]]; then
      install -m 644 "/usr/share/doc/$package/copyright" "$2/licences/$package"
    fi
  done < <(grep ' => ' <<<"$listing")
}
