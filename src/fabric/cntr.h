/* SPDX-License-Identifier: BSD-2-Clause */
/* Counters. */
#ifndef VF_CNTR_H
#define VF_CNTR_H

#include "waitable.h"

struct vf_cntr {
    struct vf_waitable waitable;
    uint64_t value, errors;
};

int vf_cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **out, void *context);

/* Counts one operation on @cntr, which may be NULL. Needs the lock. */
VF_INLINE void vf_cntr_count(struct vf_cntr *cntr, int status)
{
    if (VF_LIKELY(!cntr))
        return;
    ++*(status == 0 ? &cntr->value : &cntr->errors);
    vf_waitable_announce(&cntr->waitable);
}

#endif
