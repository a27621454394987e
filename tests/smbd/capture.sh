#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# Between two hosts: tshark decodes our traffic as SMB Direct, and a listener beyond loopback warns.
set -euo pipefail
viaduct=$1
# shellcheck source=tests/support/net.sh
. "$(dirname "$0")/../support/net.sh"
net_create "$@"
# shellcheck source=tests/smbd/common.sh
. "$(dirname "$0")/common.sh"
command -v tshark >/dev/null || skip_because "tshark is not installed"

pcap=$scratch/smbd.pcap
dumpcap -q -i wire -w - >"$pcap" 2>"$scratch/dumpcap" &
servers+=($!)
await "$scratch/dumpcap" 'File: '

start "$viaduct" smbd serve "$NET_HOST_0"
grep -q 'warning: listening beyond loopback' "$log" || die "serve gave no warning"
expect 0 '1 passed' on_host_1 "$viaduct" smbd check "$NET_HOST_0" '*LimitedCredits'
expect 0 "$NET_HOST_0:5445" on_host_1 "$viaduct" smbd probe "$NET_HOST_0"

# The probe came last, and its NEGOTIATE is echoed. That makes four with the one by which check began.
for ((tries = 0; tries < 30; tries++)); do
    decode "$pcap" -V >"$scratch/decoded" || true
    (($(grep -c 'Command: Negotiate Protocol' "$scratch/decoded") < 4)) || break
    sleep 0.3
done
count() { grep -c -- "$1" "$scratch/decoded" || true; }
(($(count 'Command: Negotiate Protocol') == 4)) || die "the SMB2 payloads were not decoded"
(($(count '^    NegotiateRequest') == 3 && $(count '^    NegotiateResponse') == 3)) || die "negotiation was not decoded"
(($(count 'DataLength: 1340') == 96)) || die "$(count 'DataLength: 1340') full fragments were decoded, not 96"
(($(count Malformed) == 0 && $(count 'Bad CRC32') == 0)) || die "a frame is malformed"

start "$viaduct" smbd bridge --listen "tcp://$NET_HOST_0" --to "smbd://$NET_HOST_0"
[[ $address == "tcp://$NET_HOST_0:445" ]] || die "the bridge listens on $address"
grep -q 'warning: listening beyond loopback' "$log" || die "bridge gave no warning"
