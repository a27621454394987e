/* SPDX-License-Identifier: BSD-2-Clause */
/* The libfabric provider's limits, and its fabric and domain, which every other object hangs from. */
#ifndef VF_PROVIDER_H
#define VF_PROVIDER_H

#include "viaduct.h"

#include <errno.h>
#include <pthread.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_log.h>
#include <stdatomic.h>
#include <stdbool.h>

#define VF_NAME "viaduct"
#define VF_INJECT_SIZE VD_TINY_MAX /* so that an unmatched inject never holds up a later message */
#define VF_IOV_LIMIT 8
#define VF_QUEUE_SIZE 65536 /* operations that one endpoint keeps a record of */

/* What op_flags may hold. */
#define VF_TX_DEFAULTS (FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define VF_RX_DEFAULTS (FI_COMPLETION | FI_MULTI_RECV)

#define VF_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define VF_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define VF_NOINLINE __attribute__((noinline))
#define VF_INLINE static inline __attribute__((always_inline))

extern struct fi_provider vf_provider;

/* libfabric calls through its tables without looking, so each slot that we lack holds this. Returns -FI_ENOSYS. */
ssize_t vf_unsupported(void);
#define VF_UNSUPPORTED ((void *)vf_unsupported)
#define VF_FID_OPS(close_, bind_, control_) \
    { \
        .size = sizeof(struct fi_ops), .close = (close_), .bind = (bind_), .control = (control_), \
        .ops_open = VF_UNSUPPORTED, .ops_set = VF_UNSUPPORTED \
    }

struct vf_fabric {
    struct fid_fabric fid;
    atomic_uint users; /* domains and event queues */
};

struct vf_domain {
    struct fid_domain fid;
    struct vf_fabric *fabric;
    bool locked;    /* false if only one thread at a time can be inside the domain's objects */
    bool automatic; /* FI_PROGRESS_AUTO */
    bool offsets;   /* regions are addressed from 0 */
    bool atomics;
    uint32_t addr_format;
    unsigned sleepers;    /* queues and counters that someone may be asleep on */
    atomic_uint users;    /* objects opened from it */
    pthread_mutex_t lock; /* guards all of those objects */
};

VF_INLINE void vf_lock(struct vf_domain *domain)
{
    if (domain->locked)
        pthread_mutex_lock(&domain->lock);
}

VF_INLINE void vf_unlock(struct vf_domain *domain)
{
    if (domain->locked)
        pthread_mutex_unlock(&domain->lock);
}

static inline struct vf_domain *vf_domain_of(struct fid_domain *fid)
{
    return (struct vf_domain *)fid;
}

/* Monotonic time. */
int64_t vf_now_us(void);

/* The sentence for a prov_errno, also copied to @buf if there is one. */
const char *vf_strerror(int prov_errno, char *buf, size_t len);

int vf_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **out);
int vf_domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context);
int vf_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context);
int vf_eq_trywait(struct fid *fid);
int vf_poll_open(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **out);

#endif
