# shellcheck shell=bash
# SPDX-License-Identifier: BSD-2-Clause
# A plain address gets the card if both ends have one and TCP if not, and the connection says why.
. tests/interop/verbs.bash

server() {
    serve cardless "$LAB_GUEST_IP:7000"
    "lab_$1"
    serve plain "$LAB_GUEST_IP:7001"
    serve wildcard 0.0.0.0:7002
    serve forced "rdma://$LAB_GUEST_IP:7003"
    serve loopback 7004
    lab_post listening
}

reaches() { expect "$1" viaduct ping -q -c 2 "${@:2}"; }

client() {
    local at=$LAB_GUEST_IP
    lab_wait listening
    expect '^link +rdma +no +this machine has no RDMA device' viaduct info
    reaches 'over tcp .*no RDMA card of the client' "$at:7001"
    [[ -z $(viaduct ping -c 1 "$at:7002" 2>&1 >/dev/null) ]]
    if [[ $1 == siw ]]; then
        reaches 'over tcp' "$at:7003"
    fi

    "lab_$1"
    expect "^device +${1}0:1 +yes +(RoCE|iWARP), port active" viaduct info
    reaches 'over tcp .*the listener has no RDMA card' "$at:7000"
    reaches 'over rdma .*both ends have an RDMA card' "$at:7001"
    reaches 'over rdma .*both ends have an RDMA card' "$at:7002"
    reaches 'over rdma' "$at:7003"
    reaches 'over rdma' "rdma://$at:7001"
    reaches 'over rdma' --link rdma "$at:7002"
    VIADUCT_LINK=rdma reaches 'over rdma' "$at:7001"
    reaches 'over tcp' --link tcp "$at:7001"
    if viaduct ping "rdma://$at:7004"; then
        echo "a listener on loopback took a client from another host"
        return 1
    fi
}

for device in ${DEVICES-rxe siw}; do
    "$LAB" run --guest "$(part server "$device")" --guest "$(part client "$device")"
done
