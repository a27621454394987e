# shellcheck shell=bash
# SPDX-License-Identifier: BSD-2-Clause
# Between two cards a stopped peer is not taken for dead, and a cut network ends busy and idle links in time.
. tests/interop/verbs.bash

# Runs from the cut: the time-out of 3 s, and 2 s for a slow guest to notice the cut and the end.
in_time() {
    lab_wait cut
    local began=${EPOCHREALTIME/./}
    "$@"
    local ms=$(((${EPOCHREALTIME/./} - began) / 1000))
    echo "ended $ms ms after the cut"
    ((ms < 5000))
}

clients_are_gone() { until (($(grep -cE 'does not answer|silent' /run/log) == 2)); do sleep 0.1; done; }

server() {
    VIADUCT_LOG=info serve log "rdma://$LAB_GUEST_IP:7000" --timeout 3s
    lab_post listening
    lab_wait pausing
    kill -STOP $!
    sleep 5
    kill -CONT $!
    in_time clients_are_gone
}

both_fail() { ! wait "$1" && ! wait "$2"; }

client() {
    local ping=(viaduct ping "rdma://$LAB_GUEST_IP:7000" --timeout 3s) idle
    lab_wait listening
    "${ping[@]}" -c 2 -i 6s &>/run/patient &
    await '^reply 1' /run/patient
    lab_post pausing
    wait $! || { cat /run/patient; return 1; }

    "${ping[@]}" -c 2 -i 60s &>/run/idle &
    idle=$!
    await '^reply 1' /run/idle
    "${ping[@]}" -c 1000000 -s 100k &>/run/busy &
    await '^reply 3' /run/busy
    lab_post connected
    in_time both_fail $idle $!
    tail -qn 2 /run/idle /run/busy
}

cut() {
    lab_wait connected
    ip link set tap2 nomaster
    lab_post cut
}

for device in ${DEVICES-rxe siw}; do
    "$LAB" run "--$device" --guest "$(part server)" --guest "$(part client)" --host "$(part cut)"
done
