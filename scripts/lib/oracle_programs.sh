# shellcheck shell=bash
# Sourced after dependencies.sh: the programs that the oracle tests compare with.

# Debian 12 has no llama.cpp. Without micromamba, its tests use the one on PATH, or are skipped.
need_llama_cpp() {
  local folder=$CACHE_FOLDER/llama.cpp
  if [[ -x $folder/bin/llama-server ]] || ! command -v micromamba >/dev/null; then return; fi
  micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    'llama.cpp=*=cpu*' >/dev/null
}
