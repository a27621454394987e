# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# MPICH from the conda environment $MPICH_PREFIX, with its own libfabric 2.x, on one host and on two.
set -euo pipefail
# shellcheck source=tests/mpi/common.sh
. tests/mpi/common.sh
mpi_prepare "$@"
use_conda MPICH_PREFIX

for ranks in 2 4 8; do
    expect_pass "$ranks" 1 timeout 300 mpiexec -n "$ranks" "$WORK/exercise"
    expect_pass "$ranks" 2 timeout 300 mpiexec -launcher rsh -launcher-exec "$mpi_dir/agent" -iface wire \
        -hosts "$(both_hosts "$ranks")" -n "$ranks" "$WORK/exercise"
done
expect_failure_without_provider timeout 60 mpiexec -n 2 "$WORK/exercise"
