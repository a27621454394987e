/* SPDX-License-Identifier: BSD-2-Clause */
/* The endpoint: one worker and one listener, since the engine matches tags within a worker. */
#ifndef VF_ENDPOINT_H
#define VF_ENDPOINT_H

#include "av.h"
#include "cntr.h"
#include "cq.h"
#include "peer.h"

#define VF_BATCH 256 /* the most completions taken from a worker at once */
#define VF_LOT_LEN 8 /* random bytes that settle whose request stands when two cross */

/* What the flags of a transmit may hold. */
#define VF_TX_FLAGS (VF_TX_DEFAULTS | FI_MATCH_COMPLETE | FI_FENCE | FI_REMOTE_CQ_DATA | FI_MORE)

enum vf_counted { VF_SENDS, VF_RECVS, VF_READS, VF_WRITES, VF_COUNTED_KINDS };

/* The transmit or the receive side. */
struct vf_side {
    struct vf_cq *cq;
    struct vf_cq *direct; /* the same, unless its messages are also counted */
    uint64_t defaults;    /* op_flags */
    uint64_t forced;      /* FI_COMPLETION, unless completions are selective */
    bool plain;           /* it is enabled and needs no lock, counts nothing, and its calls just ask for a completion */
};

struct vf_ep {
    struct fid_ep fid;
    struct vf_domain *domain;
    struct vd_worker *worker;
    struct vf_peer **table; /* by fi_addr_t; filled on first use */
    size_t table_size;
    struct vf_op_pool ops;
    struct vf_side tx, rx;
    struct vf_cntr *cntrs[VF_COUNTED_KINDS];
    uint64_t caps;
    bool enabled;
    bool one_queue; /* it needs no lock, and both sides have the same queue */
    bool refused;   /* a call has got -FI_EAGAIN since the worker was last polled */

    struct vf_av *av;
    struct vf_ep *prev, *next; /* those bound to `av` */
    struct vf_peer *peers;     /* by name */
    struct vf_link *ended;
    uint64_t last_source;
    size_t waiting_injects;
    size_t claims; /* messages that are claimed and not yet received */
    size_t min_multi_recv;
    struct vd_listener *listener;
    struct vf_name name;
    uint8_t lot[VF_LOT_LEN];
    struct ifaddrs *interfaces; /* as they were when the name was made, like those in the names of local peers */
};

extern struct fi_ops_msg vf_msg_ops;
extern struct fi_ops_tagged vf_tagged_ops;
extern struct fi_ops_rma vf_rma_ops;
extern struct fi_ops_atomic vf_atomic_ops;

int vf_ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context);

VF_INLINE struct vf_ep *vf_ep_of(struct fid_ep *fid)
{
    return (struct vf_ep *)fid;
}

/* The flags of a call that has none of its own. */
VF_INLINE uint64_t vf_defaults(const struct vf_side *side)
{
    return side->defaults | side->forced;
}

/* Checks and posts any transmit. Takes the lock. */
ssize_t vf_ep_transmit(struct vf_ep *ep, fi_addr_t addr, const struct vf_request *request);

/* The rest need the lock. */

VF_INLINE struct vf_peer *vf_peer_in_table(const struct vf_ep *ep, fi_addr_t addr)
{
    return VF_LIKELY(addr < ep->table_size) ? ep->table[addr] : NULL;
}

VF_INLINE bool vf_is_record(const struct vf_op *all, const void *context)
{
    return VF_UNLIKELY((uintptr_t)context - (uintptr_t)all < VF_POOL_BYTES);
}

/* The record that the engine's @context points to, or NULL if it is the application's own. */
VF_INLINE struct vf_op *vf_op_of(const struct vf_ep *ep, void *context)
{
    return vf_is_record(ep->ops.all, context) ? context : NULL;
}

/* ---- progress.c ---- */

#define VF_WAITABLES (2 + VF_COUNTED_KINDS)

/* Lists the queues and counters bound to @ep, once for each binding. Returns their number. */
unsigned vf_ep_waitables(const struct vf_ep *ep, struct vf_waitable *out[VF_WAITABLES]);

/* Makes progress, and puts every completion into its queue's backlog. */
void vf_ep_progress(struct vf_ep *ep);
void vf_ep_dispatch(struct vf_ep *ep, const struct vd_completion *done);
void vf_ep_rearm(struct vf_ep *ep);

/* Returns -FI_EAGAIN. It makes progress for a caller that retries without reading a queue. */
ssize_t vf_ep_try_later(struct vf_ep *ep);

VF_INLINE int vf_ep_poll(struct vf_ep *ep, struct vd_completion *batch, int max)
{
    ep->refused = false;
    return vd_poll(ep->worker, batch, VF_UNLIKELY(vf_cq_full(ep->tx.cq) || vf_cq_full(ep->rx.cq)) ? 0 : max);
}

/* Call it after polling, which disarms the worker under any thread that sleeps on it. */
VF_INLINE void vf_ep_polled(struct vf_ep *ep)
{
    if (VF_UNLIKELY(ep->domain->sleepers > 0))
        vf_ep_rearm(ep);
}

VF_INLINE uint64_t vf_kind_of(const struct vd_completion *done)
{
    return done->flags & VD_TAGGED ? FI_TAGGED : FI_MSG;
}

VF_INLINE struct fi_cq_tagged_entry vf_received(const struct vd_completion *done, void *context)
{
    const bool has_data = done->flags & VD_IMM;
    return (struct fi_cq_tagged_entry){.op_context = context,
                                       .flags = vf_kind_of(done) | FI_RECV | (has_data ? FI_REMOTE_CQ_DATA : 0),
                                       .len = done->len,
                                       .buf = done->buf,
                                       .data = has_data ? done->imm : 0,
                                       .tag = done->flags & VD_TAGGED ? done->tag : 0};
}

/* ---- recv.c ---- */

/* Posts any receive, peek or claim. Takes the lock. */
ssize_t vf_recv(struct vf_ep *ep, const struct fi_msg_tagged *msg, uint64_t flags);
/* fi_cancel(). Takes the lock. */
ssize_t vf_recv_cancel(struct fid *fid, void *context);

#endif
