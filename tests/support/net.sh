# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Two hosts for a shell test: network namespaces joined by a veth pair named "wire". Source this file, then:
#
#     net_create "$@"       # first of all: it restarts the script as host 0
#     on_host_1 COMMAND...
#     net_cut; net_mend
#
# The script also gets a PID namespace, so nothing that it starts outlives it. Status 77 means "skipped".

export NET_HOST_0=10.77.0.1 NET_HOST_1=10.77.0.2 NET_HOST6_0=fd77::1 NET_HOST6_1=fd77::2
PATH=$PATH:/usr/sbin:/sbin

skip_because() {
    echo "skipped: $*"
    exit 77
}

on_host_1() {
    nsenter --net=/run/netns/host1 "$@"
}

net_create() {
    if [[ -z ${NET_INSIDE-} ]]; then
        local unshare=(unshare --net --mount --pid --mount-proc --kill-child)
        ((EUID == 0)) || unshare+=(--map-root-user)
        "${unshare[@]}" true || skip_because "cannot make namespaces"
        NET_INSIDE=1 exec "${unshare[@]}" bash "$0" "$@"
    fi
    mount -t tmpfs tmpfs /run
    ip netns add host1
    ip link add name wire type veth peer name wire netns host1
    net_commands "$NET_HOST_0" "$NET_HOST6_0" | ip -batch -
    net_commands "$NET_HOST_1" "$NET_HOST6_1" | on_host_1 ip -batch -
}

net_commands() {
    printf '%s\n' "link set lo up" "addr add $1/24 dev wire" "addr add $2/64 dev wire nodad" "link set wire up"
}

# Silently drops all that arrives on the wire at both hosts.
net_cut() {
    local rules='add table inet cut; add chain inet cut in { type filter hook input priority 0; };'
    rules+=' add rule inet cut in iifname wire drop'
    nft "$rules" && on_host_1 nft "$rules"
}

net_mend() {
    nft delete table inet cut && on_host_1 nft delete table inet cut
}
