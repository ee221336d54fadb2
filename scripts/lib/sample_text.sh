# shellcheck shell=bash
# Sourced after dependencies.sh.

# write_sample_text FILE: about 0.8 MB of English from Debian's fortunes, a paragraph per quotation.
write_sample_text() {
  local folder=/usr/share/games/fortunes
  need_packages fortunes fortunes-min
  if [[ ! -d $folder ]]; then
    echo "error: there is no $folder; give a text file of yours as the argument" >&2
    return 1
  fi
  awk '/^%$/ { printf "\n\n"; space = ""; next }
       NF > 0 && $1 !~ /^--/ { $1 = $1; printf "%s%s", space, $0; space = " " }' \
    "$folder"/{art,education,food,fortunes,humorists,kids,law,literature,love} \
    "$folder"/{miscellaneous,people,platitudes,science,tao,wisdom,work} >"$1"
}
