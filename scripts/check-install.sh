#!/usr/bin/env bash
# Installs into a scratch folder and checks the result as a packager and a C programmer would meet it.
#   check-install.sh [MAKE-ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
prefix="$scratch/a prefix"
version=$(<VERSION)

expect() {
    [[ $2 == "$3" ]] && return
    echo "$1: expected '$3', found '$2'" >&2
    exit 1
}

# Prints the libraries that a file needs, beyond the parts of the C library.
extra_libraries() {
    objdump -p "$1" | awk '$1 == "NEEDED" && $2 !~ /^(lib(c|m|dl|rt|pthread)[.]so|ld-linux)/ { print $2 }'
}

settings=("$@" STATIC=1 "PREFIX=$prefix" "DESTDIR=$scratch/stage")
make --silent "${settings[@]}" install
mv "$scratch/stage$prefix" "$prefix"

for file in bin/loaderd bin/loaderctl lib/libloaderd.so; do
    expect "libraries of $file" "$(extra_libraries "$prefix/$file")" ""
done
expect "exports" "$(nm -D --defined-only "$prefix/lib/libloaderd.so" | awk '$2 != "A" && $3 !~ /^loaderd_/')" ""

# The program lies apart from the daemon, so the library has to find the installed one.
cat >"$scratch/user.c" <<'EOF'
#include <loaderd.h>
#include <stdio.h>

int main(int argc, char **argv) {
    loaderd_stream *stream;
    loaderd_batch *batch;
    if (argc != 2 || loaderd_open(argv[1], NULL, &stream) || loaderd_acquire(stream, 30000, &batch)) {
        puts(loaderd_error());
        return 1;
    }
    printf("%s %.4s", loaderd_version(), (const char *)loaderd_batch_data(batch, 0, 0));
    loaderd_release(batch, NULL);
    loaderd_close(stream);
    return 0;
}
EOF
PKG_CONFIG_PATH="$prefix/lib/pkgconfig" pkg-config --cflags --libs loaderd |
    xargs "${CC:-cc}" -std=c99 -Wall -Wextra -pedantic -Werror -o "$scratch/user" "$scratch/user.c"
expect "soname" "$(extra_libraries "$scratch/user")" libloaderd.so.0
printf abcdefgh >"$scratch/data.bin"
spec='{"data": {"path": "data.bin", "dtype": "uint8", "shape": [2]}, "batch_size": 2}'
first_batch=$(cd "$scratch" && env -u LOADERD_SOCKET LD_LIBRARY_PATH="$prefix/lib" ./user "$spec") || true
expect "first batch" "$first_batch" "$version abcd"

mv "$prefix" "$scratch/stage$prefix"
make --silent "${settings[@]}" uninstall
expect "files left by uninstall" "$(find "$scratch/stage" ! -type d)" ""
echo "The install works."
