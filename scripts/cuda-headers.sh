#!/usr/bin/env bash
# Locates the headers of CUDA's driver API and of NVTX, or downloads them from NVIDIA's own Python packages.
#   cuda-headers.sh find DIR...   prints the first DIR whose headers are recent enough, if any
#   cuda-headers.sh fetch DIR     puts the headers into DIR
set -euo pipefail

# Only the headers have to be this recent: the programs ask the driver for each function at run time.
readonly oldest_version=13000
readonly packages=(nvidia-cuda-runtime==13.0.96 nvidia-nvtx==13.0.85)

find_headers() {
    local dir version
    for dir in "$@"; do
        [[ -r $dir/cuda.h && -r $dir/cudaTypedefs.h && -r $dir/nvtx3/nvToolsExt.h ]] || continue
        version=$(sed -n 's/^#define CUDA_VERSION \([0-9]*\).*/\1/p' "$dir/cuda.h")
        if ((${version:-0} >= oldest_version)); then
            echo "$dir"
            return
        fi
    done
}

fetch_headers() {
    local dir=$1
    echo "Found no CUDA 13 toolkit. Downloading its headers, under NVIDIA's licence, from ${packages[*]}."
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    if ! { "${PYTHON:-python3}" -m venv "$scratch/venv" &&
        "$scratch/venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
            --target "$scratch/package" "${packages[@]}"; }; then
        echo "Cannot download ${packages[*]}, and loaderd is never built without CUDA." \
            "Run 'make deps' for python3-venv, or name a folder that holds cuda.h and nvtx3/: make CUDA_INCLUDE=DIR" >&2
        exit 1
    fi
    mkdir -p "$(dirname "$dir")"
    rm -rf "$dir.partial"
    mv "$scratch/package/nvidia/cu13/include" "$dir.partial"
    rm -rf "$dir"
    mv -T "$dir.partial" "$dir"
}

case ${1:-} in
find) find_headers "${@:2}" ;;
fetch) fetch_headers "$2" ;;
*)
    echo "usage: $0 find DIR... | fetch DIR" >&2
    exit 2
    ;;
esac
