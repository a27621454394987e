#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# Runs the examples in the folder $1, on both links. A network namespace of its own keeps their ports free.
if [[ $# == 1 ]]; then
    unshare --map-root-user --net --pid --fork true || {
        echo "SKIP: namespaces are not allowed here"
        exit 77
    }
    # The PID namespace ends the servers with this script.
    exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc "$0" "$1" inside
fi
libraries=${LD_LIBRARY_PATH-}
. "$(dirname "$0")/../package/common.sh"
export LD_LIBRARY_PATH=$libraries PATH=$build:$PATH
ip link set lo up

until_true() {
    for _ in {1..3000}; do
        "$@" && return
        sleep 0.01
    done
    fail "still false: $*"
}

listening() { [[ -n $(ss -Hltn "sport = $1") ]]; }

# refused PATTERN COMMAND...: the command fails and says why.
refused() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "no failure from: ${*:2}"
    grep -q -- "$1" <<<"$output" || fail "no '$1' from ${*:2}: $output"
}

hello() {
    refused '^01_hello: .' 01_hello "$1" 'nobody is there'
    01_hello "$1" >heard &
    until_true listening "$1"
    01_hello "$1" 'hello, world'
    wait $!
    expect '^hello, world$' cat heard
}

store() {
    02_store "$1" &
    until_true listening "$1"
    refused 'no such key' 02_store "$1" colour
    02_store "$1" colour red
    02_store "$1" shape round
    02_store "$1" colour 'dark green'
    expect '^dark green$' 02_store "$1" colour
    expect '^round$' 02_store "$1" shape
    refused 'a key has' 02_store "$1" ''
    kill $!
}

epoll() {
    local server clients=()
    03_epoll "$1" >summary &
    server=$!
    until_true listening "$1"
    refused '^03_epoll: .' 03_epoll "$1" "$(printf '%5000s' 'too long')"
    for i in 1 2 3 4; do
        03_epoll "$1" "client$i-"{1..50} >"replies$i" &
        clients+=($!)
    done
    for i in 1 2 3 4; do
        wait "${clients[i - 1]}"
        printf '%s\n' "CLIENT$i-"{1..50} | diff - "replies$i"
    done
    kill "$server"
    wait "$server"
    expect '^served 200 requests$' cat summary
}

vipl() {
    vipl_echo demo &
    expect '^hello, VIA$' vipl_echo demo localhost 'hello, VIA'
    wait $!
}

frames() {
    local container=(unshare --map-root-user --net --ipc --pid --fork --mount-proc)
    "${container[@]}" 04_frames produce "unix:$work/frames" &
    until_true test -S frames
    expect '^checked 100 frames' "${container[@]}" 04_frames consume "unix:$work/frames"
    wait $!
}

causes() {
    local line example
    for line in 01_hello 02_store 03_epoll '04_frames produce'; do
        read -ra example <<<"$line"
        refused 'port' "${example[@]}" 127.0.0.1:99999
        VIADUCT_SECRET_FILE=absent refused 'VIADUCT_SECRET_FILE is "absent"' "${example[@]}" 7000
    done
    refused 'port' 01_hello 127.0.0.1:99999 text
}

[[ ! -e $build/readme.c ]] || expect '^hello$' readme # only installed.sh builds it
causes
port=7000
for link in shm tcp; do
    [[ $link == shm ]] || export VIADUCT_LINK=$link
    hello $((port++))
    store $((port++))
    epoll $((port++))
    vipl
done
unset VIADUCT_LINK
frames
