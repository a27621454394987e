# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# The HPC Challenge benchmark checks its own results, on four ranks over two hosts.
set -euo pipefail
# shellcheck source=tests/mpi/common.sh
. tests/mpi/common.sh
mpi_prepare "$@"
input=/usr/share/doc/hpcc/examples/_hpccinf.txt
[[ -f $input ]] || skip_because "hpcc is not installed, or its example input was left out"

cd "$WORK"
sed "s/^1000 *Ns/500 Ns/" "$input" >hpccinf.txt
crowded_mpirun --mca plm_rsh_agent "$mpi_dir/agent" -H "$(both_hosts 4)" hpcc
grep -x 'Success=1' hpccoutf.txt || die "hpcc did not succeed: see $WORK/hpccoutf.txt"
! grep -w FAILED hpccoutf.txt || die "a check of hpcc's failed"
