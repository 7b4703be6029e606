#!/usr/bin/env bash
# Installs, with apt, the packages of whatever is missing, and says so first.
#   install-packages.sh [--check] {--command | --library | --python | --python-header} NAME:PACKAGE... ...
# NAME is a program, a pkg-config name, a Python module or a header of Python. With --check nothing is installed.
set -euo pipefail

present() {
    case $1 in
    --command) command -v "$2" ;;
    --library) "${PKG_CONFIG:-pkg-config}" --exists "$2" ;;
    --python) "${PYTHON:-python3}" -c "import $2" ;;
    --python-header) [[ -r $("${PYTHON:-python3}" -c 'import sysconfig; print(sysconfig.get_path("include"))')/$2 ]] ;;
    *) return 1 ;;
    esac >/dev/null 2>&1
}

fail() {
    echo "Missing packages, by their Debian names: ${missing[*]}. $1" >&2
    exit 1
}

check_only=false
kind=
missing=()
for argument in "$@"; do
    case $argument in
    --check) check_only=true ;;
    --*) kind=$argument ;;
    *) present "$kind" "${argument%%:*}" || missing+=("${argument#*:}") ;;
    esac
done
((${#missing[@]})) || exit 0

command -v apt-get >/dev/null || fail "Install their equivalents with this system's package manager."
! $check_only || fail "Install them with: sudo apt-get install ${missing[*]}"

as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "There is no sudo: ask an administrator to install them."
    as_root=(sudo "${as_root[@]}")
fi

echo "Installing with apt-get, as root: ${missing[*]}"
# One unreachable third-party repository fails the update, yet the packages may well be available.
"${as_root[@]}" apt-get update -qq || echo "apt-get update failed; trying with the lists at hand." >&2
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends -o DPkg::Lock::Timeout=120 "${missing[@]}" ||
    fail "apt-get could not install them."
