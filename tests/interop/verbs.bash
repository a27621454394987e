# shellcheck shell=bash
# SPDX-License-Identifier: BSD-2-Clause
# What the cases for the card link share.

if [[ ! -x $BUILD/tests/verbs/test_verbs_link ]]; then
    echo "this build has no link for RDMA cards"
    exit 77
fi

# conformance ROLE ADDRESS: prints the command for one side of the suite. $CASES narrows it to names with those words.
conformance() { printf '%q --%s %s ^huge/ %s' "$BUILD/tests/conformance/test_conformance" "$1" "$2" "${CASES-}"; }

conformance_between_guests() {
    "$LAB" run "--$1" --timeout 1200 \
        --guest "$(conformance serve "rdma://\$LAB_GUEST_IP:7000")" \
        --guest "$(conformance peer "rdma://\$LAB_GUEST_IP:7000")"
}

# part FUNCTION ARGUMENT...: prints a command for the lab that calls a function of this case, with viaduct on its path.
part() {
    declare -f
    printf 'set -o pipefail; BUILD=%q; PATH=%q:%s;' "$BUILD" "$BUILD" "\$PATH"
    printf ' %q' "$@"
}

# expect PATTERN COMMAND...: the command succeeds, and a line of its output matches.
expect() {
    local output status=0
    output=$("${@:2}" 2>&1) || status=$?
    echo "$output"
    if ((status != 0)) || ! grep -qE -- "$1" <<<"$output"; then
        echo "expected '$1' and status 0, not $status, from: ${*:2}"
        return 1
    fi
}

# await PATTERN FILE: returns once a line of the file matches. The lab's time-out bounds the wait.
await() { until grep -qsE -- "$1" "$2"; do sleep 0.1; done; }

# serve NAME ARGUMENT...: starts `viaduct serve`, which writes to /run/NAME, and waits until it listens.
serve() {
    viaduct serve -v "${@:2}" &>"/run/$1" &
    await 'listening' "/run/$1"
}
