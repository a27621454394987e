/* SPDX-License-Identifier: BSD-2-Clause */
/* Completion queues. */
#ifndef VF_CQ_H
#define VF_CQ_H

#include "waitable.h"

struct vf_entry {
    struct fi_cq_tagged_entry tagged; /* every other format is a prefix of this one */
    fi_addr_t source;
    size_t overflow; /* bytes that did not fit the receive */
    int status;      /* the engine's */
};

/*
 * Most completions go from a worker straight to the reader's array. The backlog holds the others: errors and what
 * follows them, and those that turned up while the application read something else.
 */
struct vf_cq {
    struct vf_waitable waitable;
    struct fi_ops_cq ops; /* with the read that is compiled for its format */
    size_t entry_size;
    struct vf_entry *backlog; /* a ring */
    size_t capacity, head, count;
    size_t limit; /* with this many unread, the endpoints leave completions in their workers, which then push back */
    bool overrun; /* an entry was lost for want of memory */
    atomic_bool signalled;
    atomic_uint empty_reads; /* in a row */
};

int vf_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context);

/* Appends to the backlog of @cq, which may be NULL. Needs the lock. */
void vf_cq_push(struct vf_cq *cq, const struct vf_entry *entry);

VF_INLINE bool vf_cq_full(const struct vf_cq *cq)
{
    return cq && cq->count >= cq->limit;
}

#endif
