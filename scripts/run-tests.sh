#!/usr/bin/env bash
# Runs the test suites on programs that are already built, and builds nothing.
#   run-tests.sh [--gpu] FOLDER [unit] [system] [python] [julia] [example] [compat]
# FOLDER is a build folder or a test bundle. Without --gpu the simulated driver stands in for CUDA.
# The suite compat needs the releases, which `make test-compat` builds and names in LOADERD_RELEASES.
# With LOADERD_STRICT_SKIPS=1, a skip that is not in tests/allowed-skips.txt fails the run.
set -euo pipefail

gpu=false
if [[ ${1:-} == --gpu ]]; then
    gpu=true
    shift
fi
if [[ ! -x ${1:-}/loaderd ]]; then
    echo "usage: $0 [--gpu] FOLDER [unit] [system] [python] [julia] [example] [compat]; FOLDER must hold loaderd" >&2
    exit 2
fi
LOADERD_BUILD=$(realpath "$1")
export LOADERD_BUILD
shift
suites=("$@")
if ((${#suites[@]} == 0)); then
    suites=(unit system python)
    if $gpu; then suites+=(example); else suites+=(julia); fi
fi

[[ -z ${LOADERD_CORPUS:-} ]] || LOADERD_CORPUS=$(realpath -m "$LOADERD_CORPUS")
unset LOADERD_SOCKET
# Containers often set this, and each of the tests' many processes would then compile PyTorch anew.
unset PYTHONDONTWRITEBYTECODE
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
julia=${JULIA-$(command -v julia || true)}
# The tests of a release run it from another folder.
[[ $julia != */* ]] || julia=$(realpath --no-symlinks "$julia")
if $gpu; then
    if ! nvidia-smi --list-gpus 2>/dev/null | grep '^GPU '; then
        echo "nvidia-smi finds no GPU. 'make test' runs the same tests on the simulated driver." >&2
        exit 1
    fi
    driver=(env LOADERD_TEST_GPU=1)
    jobs=${TEST_JOBS:-4}
    # The other unit and Python tests use no GPU, or need the simulator's controls.
    unit_filter=(--filter 'device_copies/*')
    pytest_marks=gpu
    pytest_options=()
else
    driver=(env -u CUDA_VISIBLE_DEVICES -u LOADERD_TEST_GPU
        "LD_LIBRARY_PATH=$LOADERD_BUILD/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}")
    jobs=${TEST_JOBS:-2}
    unit_filter=()
    pytest_marks=
    # Whole files, so that the tests of one share its daemon and its imports.
    pytest_options=(--numprocesses "$jobs" --dist loadfile)
fi

# An interpreter cannot load a sanitized library.
sanitized=false
if grep --quiet --extended-regexp '__(a|t|ub)san_' "$LOADERD_BUILD/libloaderd.so.0"; then
    sanitized=true
    pytest_marks="${pytest_marks:+$pytest_marks and }not plain"
    pytest_options+=(--ignore tests/python)
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export XDG_CACHE_HOME=$scratch/cache
export PYTHONPATH=$LOADERD_BUILD/python

# An embedded daemon has no terminal and no parent that waits for it, so its reports can only come as files.
reports=$scratch/reports
mkdir "$reports"
# Beside ASan, GCC's UBSan ignores log_path: it aborts instead, and ASan logs the abort with its stack.
logging=log_path=$reports/report:allocator_may_return_null=1
# They guess where a loaded library's thread-local storage lies, as libcurl's, and now and then die of a wrong guess.
logging+=:intercept_tls_get_addr=0
sanitizers=("ASAN_OPTIONS=$logging:handle_abort=1:${ASAN_OPTIONS:-}"
    "UBSAN_OPTIONS=$logging:abort_on_error=1:print_stacktrace=1:${UBSAN_OPTIONS:-}"
    "TSAN_OPTIONS=$logging:${TSAN_OPTIONS:-}")

# The suites' reports, which say what was skipped.
results=$scratch/results
mkdir "$results"

# run_criterion SUITE [--filter PATTERN]
run_criterion() {
    local report=$results/$1.tap
    [[ -z ${2:-}${CRITERION_TEST_PATTERN:-} ]] || report=$results/$1.filtered.tap
    "${driver[@]}" "$LOADERD_BUILD/tests/$1" --jobs "$jobs" --tap="$report" "${@:2}"
}

run_suite() {
    case $1 in
    unit) run_criterion unit "${unit_filter[@]}" ;;
    system) run_criterion system ;;
    python) "${driver[@]}" "$python" -m pytest -m "$pytest_marks" "${pytest_options[@]}" \
        --junitxml "$results/python.xml" ;;
    julia)
        if $sanitized; then
            echo "Skipped: Julia cannot load a sanitized library."
        elif [[ -z $julia ]]; then
            echo "Skipped: there is no julia. Install it or micromamba, or set JULIA to its path."
        else
            "${driver[@]}" LOADERD_LIBRARY="$LOADERD_BUILD/libloaderd.so.0" JULIA_DEPOT_PATH="$scratch/julia:" \
                "$julia" --startup-file=no --optimize=0 --pkgimages=existing --threads=4 --project=julia \
                julia/test/runtests.jl
        fi 2>&1 | tee "$results/julia.log"
        ;;
    compat)
        "${driver[@]}" JULIA="$julia" LOADERD_TEST_RESULTS="$results" "$python" -m pytest \
            --numprocesses "$jobs" --maxschedchunk 1 --junitxml "$results/compat.xml" tests/compat
        ;;
    example)
        if [[ -x $LOADERD_BUILD/examples/consumer ]]; then
            "${driver[@]}" "$LOADERD_BUILD/examples/consumer"
        else
            echo "Skipped: the example is built only with nvcc, and without sanitizers."
        fi 2>&1 | tee "$results/example.log"
        ;;
    *)
        echo "There is no suite '$1': choose from unit, system, python, julia, example and compat." >&2
        return 1
        ;;
    esac
}

# Lists the processes that the tests started and that still run: only they have our folder in their environment.
stragglers() {
    grep --files-with-matches --no-messages --fixed-strings "$logging" /proc/[0-9]*/environ | cut -d/ -f3 || true
}

failed=()
for suite in "${suites[@]}"; do
    echo "== $suite tests"
    started=$SECONDS
    (export "${sanitizers[@]}" && run_suite "$suite") || failed+=("$suite")
    echo "== $suite tests took $((SECONDS - started)) s"
done

strict=()
[[ ${LOADERD_STRICT_SKIPS:-} != 1 ]] || strict=(--strict)
"$python" scripts/check_skips.py "${strict[@]}" tests/allowed-skips.txt "$results" || failed+=(skips)

# Embedded daemons linger a little, and leaks are reported only at exit.
deadline=$((SECONDS + 60))
while left=$(stragglers) && [[ -n $left ]]; do
    if ((SECONDS >= deadline)); then
        echo "The tests left processes running: ${left//$'\n'/ }" >&2
        failed+=(clean-up)
        break
    fi
    sleep 0.2
done

# A refused allocation is only a warning: the programs are meant to survive it.
if grep --recursive --quiet --invert-match 'WARNING: .*Sanitizer failed to allocate' "$reports"; then
    tail --verbose --lines=+1 "$reports"/* >&2
    failed+=(sanitizers)
fi
if ((${#failed[@]})); then
    echo "FAILED: ${failed[*]}" >&2
    exit 1
fi
echo "Passed: ${suites[*]}"
