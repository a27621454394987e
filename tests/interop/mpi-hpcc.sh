# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# The HPC Challenge benchmark checks its own results, on four ranks over two hosts.
set -euo pipefail
# shellcheck source=tests/mpi/common.sh
. tests/mpi/common.sh
mpi_prepare "$@"
command -v hpcc >/dev/null || skip_because "hpcc is not installed"

cd "$WORK"
# Slim images leave out /usr/share/doc, and with no input file hpcc picks a small problem of its own.
crowded_mpirun --mca plm_rsh_agent "$mpi_dir/agent" -H "$(both_hosts 4)" hpcc
grep -x 'Success=1' hpccoutf.txt || die "hpcc did not succeed: see $WORK/hpccoutf.txt"
! grep -w FAILED hpccoutf.txt || die "a check of hpcc's failed"
