/* SPDX-License-Identifier: BSD-2-Clause */
/* Registers memory with a device, and rations it, since the kernel counts it against `ulimit -l`. */
#include "link/verbs/verbs.h"

#include <errno.h>
#include <sys/resource.h>

#define ALLOWANCE_MIN (8 * VD_KIB)
#define ALLOWANCE_MAX (8 * VD_MIB) /* pinning blocks the worker, and beyond this its fixed cost no longer shows */

static atomic_size_t pinned; /* bytes, in the whole process */

static rlim_t limit(void)
{
    struct rlimit memlock = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_MEMLOCK, &memlock);
    return memlock.rlim_cur;
}

struct ibv_mr *vd_pin(struct ibv_pd *pd, void *buf, size_t len, unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, buf, len, access);
    if (mr)
        pinned += mr->length;
    return mr;
}

void vd_unpin(struct ibv_mr *mr)
{
    if (!mr)
        return;
    pinned -= mr->length;
    ibv_dereg_mr(mr);
}

/*
 * Transfers share the first half of the limit, each taking half of what is left of it. The other half stays for what
 * cannot be divided: the buffers of new links, windows on regions, and a small part for each further transfer.
 */
size_t vd_pin_allowance(void)
{
    const uint64_t shared = limit() / 2;
    const uint64_t left = shared - vd_min(pinned, shared);
    return vd_max(vd_min(left / 2, ALLOWANCE_MAX), ALLOWANCE_MIN);
}

int vd_pin_fail(struct vd_worker *worker, int error, const char *what)
{
    const rlim_t max = limit();
    /* The kernel says EPERM when the limit is 0. */
    if ((error != ENOMEM && error != EPERM) || max == RLIM_INFINITY)
        return vd_worker_fail(worker, -error, "the RDMA device cannot %s: %s", what, strerror(error));
    return vd_worker_fail(worker, -ENOMEM,
                          "the RDMA device cannot %s: %zu KiB are locked already and the limit is %zu KiB; "
                          "raise `ulimit -l`",
                          what, pinned / VD_KIB, (size_t)max / VD_KIB);
}
