# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# What the shell tests of SMB Direct share, here and in tests/interop.

servers=()
scratch=$(mktemp -d)
trap 'kill "${servers[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT

die() {
    echo "FAILED: $*" >&2
    exit 1
}

# await FILE TEXT: waits for a line with TEXT.
await() {
    local tries
    for ((tries = 0; tries < 1500; tries++)); do
        grep -qsF -- "$2" "$1" && return
        sleep 0.02
    done
    die "no '$2' in: $(cat "$1")"
}

# start COMMAND...: starts a server and waits until it listens. Sets $address, and $log to the file of its messages.
start() {
    log=$(mktemp -p "$scratch")
    "$@" 2>"$log" &
    servers+=($!)
    await "$log" 'listening on '
    # shellcheck disable=SC2034
    address=$(sed -n 's/.*listening on //p' "$log")
}

# expect STATUS PATTERN COMMAND...: the command must exit so, and its output must match the extended pattern.
expect() {
    local want=$1 pattern=$2 status=0
    shift 2
    output=$("$@" 2>&1) || status=$?
    [[ $status == "$want" && $output =~ $pattern ]] || die "$* gave status $status, wanted $want and '$pattern': $output"
}

# decode FILE ARGUMENT...: runs tshark on a capture. Port 5445 belongs to another dissector, so heuristics go first.
decode() {
    tshark -r "$1" -o tcp.try_heuristic_first:TRUE -o iwarp_ddp_rdmap.reassemble_iwarp_rdma_send:FALSE \
        "${@:2}" 2>/dev/null
}
