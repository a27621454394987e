/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Records of operations. A plain send or receive has none: the engine carries the caller's context. Anything that needs
 * more remembered (no completion wanted, data to copy, a connection to wait for, steps to take) gets a record, and the
 * record is the engine's context. All records lie in one array, so a context's address tells which it is.
 */
#ifndef VF_OP_H
#define VF_OP_H

#include "provider.h"

struct vf_ep;
struct vf_peer;

/* In the bits that libfabric leaves to providers. */
#define VF_UNREPORTED (1ULL << 60) /* an inject call: it may finish as it is posted */
#define VF_UNCOUNTED (1ULL << 61)  /* our own doing, not the application's */

struct vf_atomic {
    enum fi_datatype datatype;
    enum fi_op op;
    uint64_t operand, compare; /* their bits */
    uint64_t guess;            /* what the word is thought to hold */
    void *result;              /* or NULL */
};

/* What the application asked for. */
struct vf_request {
    uint64_t flags; /* the completion's (such as FI_TAGGED | FI_SEND) and the operation's */
    void *context;
    const struct iovec *iov;
    size_t iov_count;
    uint64_t tag, data;
    uint64_t remote_addr, key;
    const struct vf_atomic *atomic;
};

struct vf_op {
    struct vf_op *prev, *next; /* among the free, or those that wait for a peer */
    struct vf_peer *peer;
    struct vf_request request; /* points into this record; `flags` is 0 while it is free */
    struct iovec iov[VF_IOV_LIMIT];
    union {
        uint8_t bytes[VF_INJECT_SIZE];
        struct vf_atomic atomic;
    };
};

/* Transmits and receives may each hold VF_QUEUE_SIZE records. */
struct vf_op_pool {
    struct vf_op *all;
    struct vf_op *free;
    size_t touched; /* records past this have never been used, and take no memory */
    size_t transmits, receives;
};

#define VF_POOL_BYTES (2 * sizeof(struct vf_op) * VF_QUEUE_SIZE)

int vf_op_pool_open(struct vf_op_pool *pool);
void vf_op_pool_close(struct vf_op_pool *pool);

/* Copies @request, and its data with FI_INJECT. Returns NULL if there is no record left. */
struct vf_op *vf_op_new(struct vf_op_pool *pool, const struct vf_request *request);
void vf_op_free(struct vf_op_pool *pool, struct vf_op *op);

/* Hands a transmit to the engine, and returns what that does. After success @op may be gone. */
int vf_op_post(struct vf_ep *ep, struct vf_op *op, struct vd_conn *conn);

/* Counts and reports the transmit @op, and frees it. */
void vf_op_finish(struct vf_ep *ep, struct vf_op *op, int status);

/* ---- arithmetic.c ---- */

/* The bytes in @datatype, or 0 if we have no atomics on it. */
size_t vf_atomic_size(enum fi_datatype datatype);
uint64_t vf_atomic_load(enum fi_datatype datatype, const void *from);
/* Whether @atomic may need several steps, so that nothing can be posted behind it until it has finished. */
bool vf_atomic_takes_steps(const struct vf_atomic *atomic);
int vf_atomic_post(struct vf_op *op, struct vd_conn *conn);
/* Takes the word that a step @found. Returns whether that finishes the atomic; if not, post it again. */
bool vf_atomic_advance(struct vf_atomic *atomic, uint64_t found);
int vf_atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attr,
                    uint64_t flags);

static inline size_t vf_iov_len(const struct iovec *iov, size_t count)
{
    size_t len = 0;
    for (size_t i = 0; i < count; i++)
        len += iov[i].iov_len;
    return len;
}

/* The engine's flags for a transmit with libfabric's @flags. */
VF_INLINE unsigned vf_engine_flags(uint64_t flags)
{
    return (flags & FI_TAGGED ? VD_TAGGED : 0) | (flags & FI_REMOTE_CQ_DATA ? VD_IMM : 0) |
           (flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) ? VD_DELIVERED : 0) | (flags & FI_FENCE ? VD_FENCE : 0) |
           (flags & VF_UNREPORTED ? VD_INJECT : 0);
}

/* Posts the send that @request describes. */
VF_INLINE int vf_post_send(struct vd_conn *conn, const struct vf_request *request, void *context)
{
    const unsigned flags = vf_engine_flags(request->flags);
    if (request->iov_count == 1 && flags == VD_TAGGED)
        return vd_send_tagged(conn, request->iov->iov_base, request->iov->iov_len, request->tag, context);
    if (request->iov_count == 1 && flags == (VD_TAGGED | VD_INJECT))
        return vd_inject_tagged(conn, request->iov->iov_base, request->iov->iov_len, request->tag);
    if (request->iov_count == 1 && flags == 0)
        return vd_send(conn, request->iov->iov_base, request->iov->iov_len, context);
    const struct vd_send_args args = {request->iov, request->iov_count, flags, context, request->tag, request->data};
    return vd_sendmsg(conn, &args);
}

#endif
