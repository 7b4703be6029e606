#!/usr/bin/env bash
# Runs fuzz targets, FUZZ_JOBS at a time (one a core by default), and prints a line of figures for each.
# Usage: fuzz.sh FOLDER SECONDS TARGET...   FOLDER holds the programs and seeds/, and gets the results.
set -euo pipefail

folder=$(realpath "$1") seconds=$2
shift 2

# A target that crashes cannot remove its own files.
TMPDIR=$(mktemp -d)
export TMPDIR UBSAN_OPTIONS=print_stacktrace=1
trap 'rm -rf "$TMPDIR"' EXIT

run() {
    local log=$folder/$1.log status=0 TIMEFORMAT='%0R s, CPU %1U s user and %1S s system' times
    mkdir -p "$folder/corpus/$1" "$folder/findings"
    times=$({ time "$folder/fuzz-$1" -max_total_time="$seconds" -timeout=60 -max_len=16384 \
        -entropic_scale_per_exec_time=1 -dict="$folder/seeds/words" -len_control=100 -print_funcs=0 \
        -artifact_prefix="$folder/findings/$1-" "$folder/corpus/$1" "$folder/seeds/$1" >"$log" 2>&1; } 2>&1) ||
        status=$?
    if ((status)); then
        grep -v '^#[0-9]' "$log" | tail -n 100 | cut -c 1-200 >&2
        echo "$1: FAILED after $times; see $log" >&2
        return 1
    fi
    awk -v head="$1: $times" '/^INFO: Loaded .* modules/ { edges = substr($5, 2) }
        $2 == "DONE" { printf "%s, %s runs, %s of %s edges\n", head, substr($1, 2), $4, edges }' "$log"
}

export -f run
export folder seconds
# shellcheck disable=SC2016 # The inner shell expands it.
printf '%s\n' "$@" | xargs --max-procs="${FUZZ_JOBS:-$(nproc)}" --max-args=1 bash -c 'run "$0"'
