# shellcheck shell=bash
# SPDX-License-Identifier: BSD-2-Clause
# What the packaging checks share. Each takes the build folder as its argument and works in a folder of its own.
set -euo pipefail

source_dir=$(realpath "$(dirname "$0")/../..")
build=$(realpath "$1")
version=$(sed -n 's/^#define VD_VERSION "\(.*\)"/\1/p' "$source_dir/include/viaduct.h")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset LD_LIBRARY_PATH FI_PROVIDER_PATH MAKEFLAGS "${!VIADUCT_@}"

fail() {
    echo "FAIL: $*" >&2
    exit 1
}

# expect PATTERN COMMAND...: the command succeeds, and a line of its output matches.
expect() {
    local output
    output=$("${@:2}") || fail "status $? from: ${*:2}"
    grep -qE -- "$1" <<<"$output" || fail "no '$1' in the output of ${*:2}: $output"
}

# run_consumers FOLDER: the programs of consumer/, built there, work.
run_consumers() {
    expect "^hello from $version$" "$1/uses_viaduct"
    "$1/uses_vipl" || fail "$1/uses_vipl"
}

has_provider() { [[ -n $(find "$build" -name libviaduct-fi.so -print -quit) ]]; }
