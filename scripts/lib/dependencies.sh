# shellcheck shell=bash
# Sourced by the scripts: installs what the project needs, or says what to install.

readonly BUILD_PACKAGES=(
  g++ cmake ninja-build pkg-config libfmt-dev nlohmann-json3-dev libsimdjson-dev libhwy-dev
  libsentencepiece-dev libpcre2-dev libutf8proc-dev libxxhash-dev zlib1g-dev
  libicu-dev libsodium-dev libcurl4-openssl-dev libssl-dev libfaiss-dev libopenblas0-openmp
  libarchive-dev libjpeg-dev libpng-dev libwebp-dev libyaml-cpp-dev libcpp-httplib-dev
)
readonly CACHE_FOLDER=${XDG_CACHE_HOME:-$HOME/.cache}/bevatron

# need_packages DEBIAN_PACKAGE...
need_packages() {
  if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    echo "This is no Debian-like system, so nothing is installed for you." >&2
    echo "If the next step fails, install your system's equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing and there is no sudo. As root, run:" >&2
      echo "  apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Where there is a CUDA toolkit: NVIDIA's headers for cuDNN's graphs, where CMake looks for them.
need_cudnn_frontend() {
  command -v nvcc >/dev/null || [[ -x /usr/local/cuda/bin/nvcc ]] || return 0
  local pin folder
  pin=$(<scripts/lib/cudnn-requirements.txt)
  folder=$CACHE_FOLDER/${pin/==/-}
  [[ -e $folder/include/cudnn_frontend.h ]] && return
  need_python scripts/lib/cudnn-requirements.txt --no-deps --upgrade --target "$folder" ||
    echo "Could not install $pin; building without cuDNN." >&2
}

# Unless the system has an Arrow that cmake/arrow.cmake takes: Apache's wheel, where that looks.
need_arrow() {
  if pkg-config --atleast-version=21 parquet arrow-csv && ! pkg-config arrow-orc; then return; fi
  local pin folder
  pin=$(<scripts/lib/arrow-requirements.txt)
  folder=$CACHE_FOLDER/${pin/==/-}
  [[ -e $folder/pyarrow/include/parquet/arrow/reader.h ]] && return
  need_python scripts/lib/arrow-requirements.txt --no-deps --only-binary :all: --upgrade \
    --target "$folder" || echo "Could not install $pin; building without Parquet and CSV." >&2
}

need_build_packages() {
  need_packages "${BUILD_PACKAGES[@]}"
  # For Intel's bf16 units, which the machine that runs the program may have though this has none.
  if [[ $(uname -m) == x86_64 ]]; then need_packages libdnnl-dev; fi
  need_cudnn_frontend
  need_arrow
}

# need_python REQUIREMENTS_FILE [PIP_OPTION...]: installs into a private environment and puts it
# first on PATH.
need_python() {
  local environment=$CACHE_FOLDER/python
  if [[ ! -x $environment/bin/pip ]]; then
    need_packages python3 python3-venv
    python3 -m venv "$environment"
  fi
  "$environment/bin/pip" install --quiet --disable-pip-version-check --no-compile -r "$@" || return
  PATH=$environment/bin:$PATH
}
