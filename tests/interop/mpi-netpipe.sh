# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# NetPIPE's integrity run, over shared memory and between two hosts.
set -euo pipefail
# shellcheck source=tests/mpi/common.sh
. tests/mpi/common.sh
mpi_prepare "$@"
command -v NPopenmpi >/dev/null || skip_because "netpipe-openmpi is not installed"

cd "$WORK"
for hosts in "$NET_HOST_0:2" "$(both_hosts 2)"; do
    crowded_mpirun --mca plm_rsh_agent "$mpi_dir/agent" -H "$hosts" NPopenmpi -i -u 1048576 -n 5 &>output
    passed=$(grep -c 'Integrity check passed' output) || true
    ((passed == 36)) || die "$hosts: $passed of 36 sizes passed: $(<output)"
    echo "$hosts: 36 sizes passed"
done
