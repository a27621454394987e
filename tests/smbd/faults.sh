#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# check fails, for the right reason, against servers that are faulty on purpose.
set -euo pipefail
viaduct=$1 faulty=$2
# shellcheck source=tests/smbd/common.sh
. "$(dirname "$0")/common.sh"

# catches FAULT CASE REASON, in the background: many cases end only by waiting.
checks=()
catches() {
    start "$faulty" "$1"
    expect 1 "^FAIL  [^:]*: .*$3.*0 passed, 1 failed" "$viaduct" smbd check "$address" "*$2" --slow --timeout 2s \
        --negotiate-timer 100ms --idle-timer 100ms --keepalive-timer 1s &
    checks+=($!)
}

# With no further fault the server carries messages well, so the failures below are not its clumsiness.
start "$faulty" lax
expect 0 '11 passed, 0 failed' "$viaduct" smbd check "$address" --slow --idle-timer 100ms '*OperationWith*' \
    '*ConsumeAll*Credits' '*Transfer_Basic*' '*VariableLength*' '*_Redundancy' '*ReceiveMax*' '*Connection_Client'

start "$faulty" refuses
expect 1 '0 passed, 42 failed' "$viaduct" smbd check "$address" --slow --timeout 100ms --negotiate-timer 10ms &
refused=$!

catches lax Negotiate_Basic 'PreferredSendSize is 1364, over 1024'
catches lax SendSizeWithZero 'MaxReceiveSize is 1364, over 128'
catches lax Negotiate_UncompletedMessage 'accepted the request'
catches lax LessThanMinVersion 'not STATUS_NOT_SUPPORTED'
catches lax NegativeParameter_CreditsRequested 'CreditsRequested 0: .*accepted'
catches lax NegativeParameter_MaxReceiveSize 'MaxReceiveSize 127: .*accepted'
catches lax NegativeParameter_MaxFragmentedSize 'MaxFragmentedSize 131071: .*accepted'
catches lax NegotiationTimer_Timeout 'still connected'
catches lax CreditServer_Timeout 'still connected'
catches lax NegativeParameter_CreditRequested 'still connected'
catches lax Transfer_UncompletedMessage 'still connected'
catches lax Against8ByteAligned 'DataOffset 23: .*replied'
catches lax DataOffset_AgainstMessageLength 'DataOffset 32: still connected'
catches lax DataLength_AgainstMessageLength 'still connected'
catches lax DataLength_AgainstMaxReceiveSize 'replied'
catches lax NegativeParameter_AgainstMaxFragmentedSize '131073 bytes: .*replied'
catches lax RemainingDataLength_AgainstMaxFragmentedSize 'still connected'
catches lax RemainingDataLength_Zero 'replied'
catches lax ReassemblyRemaining 'replied'
catches lax Connection_Server 'no keepalive'
catches lax Connection_Server_Timeout 'no keepalive'
catches generous DisconnectAfterNegotiate 'CreditsGranted is 11, over 10'
catches stingy ConsumeAllSendCredits 'no credit was granted'
catches stingy LimitedCredits 'without a credit'
catches spendthrift ConsumeAllReceiveCredits 'last credit'
catches overruns CreditServer_Timeout 'no credit for'
catches oversends ReceiveMaxReceiveSize 'longer than our MaxReceiveSize'
catches corrupts SmallBytesOfData 'differs'
catches corrupts ModerateBytesData 'differs'
catches corrupts VariableLengthSegment 'differs'
catches parrots Connection_Client 'flag set again'
for pid in "${checks[@]}" "$refused"; do
    wait "$pid"
done

start "$faulty" refuses
expect 1 "step 'negotiate': .*0xC000000D" "$viaduct" smbd probe "$address"
