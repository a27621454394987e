# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Open MPI 5 from the conda environment $OPENMPI5_PREFIX, whose windows need RMA and atomics.
set -euo pipefail
# shellcheck source=tests/mpi/common.sh
. tests/mpi/common.sh
mpi_prepare "$@"
use_conda OPENMPI5_PREFIX

for ranks in 2 4 8; do
    expect_pass "$ranks" 1 crowded_mpirun -np "$ranks" "$WORK/exercise"
    expect_pass "$ranks" 2 crowded_mpirun --prtemca plm_ssh_agent "$mpi_dir/agent" -H "$(both_hosts "$ranks")" \
        "$WORK/exercise"
done
expect_failure_without_provider crowded_mpirun -np 2 "$WORK/exercise"
