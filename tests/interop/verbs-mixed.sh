# shellcheck shell=bash
# SPDX-License-Identifier: BSD-2-Clause
# The conformance suite passes between the card link on siw and the TCP link on the host, with either as the server.
. tests/interop/verbs.bash

"$LAB" run --siw --timeout 1200 \
    --guest "VIADUCT_LINK=rdma $(conformance serve "\$LAB_GUEST_IP:7000")" \
    --host "VIADUCT_LINK=tcp $(conformance peer "\$LAB_GUEST_IP:7000")"
"$LAB" run --siw --timeout 1200 \
    --host "VIADUCT_LINK=tcp $(conformance serve "\$LAB_HOST_IP:7000")" \
    --guest "VIADUCT_LINK=rdma $(conformance peer "\$LAB_HOST_IP:7000")"
