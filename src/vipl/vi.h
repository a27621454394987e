/* SPDX-License-Identifier: BSD-2-Clause */
/* A VI: its two queues of descriptors, their completion queues, and its connection. Hold the NIC's lock throughout. */
#ifndef VIPL_VI_H
#define VIPL_VI_H

#include "memory.h"

/* ---- Work queues (post.c, done.c, recheck.c) ---- */

/* A posted descriptor. The descriptor itself has no room for this, and may be deregistered while posted. */
struct work {
    struct work *next;
    struct queue *queue;
    VIP_DESCRIPTOR *desc;
    struct region *home; /* where the descriptor is; NULL once it may not be touched */
    struct region *data; /* where its first bytes are, from its issue on; or NULL */
    uint32_t status;     /* CS.Status to be; has VIP_STATUS_DONE once the outcome is known */
    uint32_t len, imm;   /* what a receive got */
    uint32_t recalls;    /* cancellations whose completions are yet to come */
    uint16_t segments;
    uint16_t fault; /* VIP_STATUS_* error with which a bad receive will meet its message */
    bool scattered; /* it has data in other regions too */
};

/*
 * The engine may finish work in any order, but the program sees it finish in the order posted:
 *
 *     head ... complete ... unpublished ... with the engine, or done out of turn ... unissued ... waiting ... tail
 *
 * Each pointer is NULL if nothing is at or behind it.
 */
struct queue {
    struct work *head, *unpublished, *unissued, *tail;
    struct vi *vi;
    struct cq *cq;
    unsigned count;
    bool is_recv;
    struct waiters waiters;
    struct notices asked;
};

/* Moves both queues on as far as the state of @vi allows. */
void queues_advance(struct vi *vi);

/* Takes in the completion of a send, receive, put or get. */
void queue_complete(struct nic *nic, const struct vd_completion *completion);

/*
 * Makes sure that no descriptor of @vi touches memory that it has just lost the right to. Make progress before, and
 * again before letting go of the lock, which takes in the receives that this cancels.
 */
void queues_recheck(struct vi *vi);

/* Frees what is in @queue, without touching any descriptor. */
void queue_release(struct queue *queue);

/* ---- Completion queues (cq.c) ---- */

struct cq_entry {
    struct vi *vi;
    unsigned life; /* of the VI, which may be destroyed while the entry waits */
    bool is_recv;
};

struct cq {
    struct handle handle;
    struct cq_entry *ring;
    unsigned capacity; /* a power of two */
    unsigned first, count;
    unsigned users;
    bool overflowed;
    struct waiters waiters;
    struct notices asked;
};

void cq_push(struct cq *cq, struct vi *vi, bool is_recv);
void cq_release(struct cq *cq);

/* ---- VIs (vi.c) ---- */

/* A connection of the engine's. It outlives its VI's interest in it, until VD_OP_CLOSE. */
struct session {
    LIST_ENTRY(session) link;
    struct vd_conn *conn;
    struct vi *vi; /* or NULL */
};

struct vi {
    struct handle handle;
    struct vd_conn *conn; /* NULL unless work can be given to it */
    uint64_t source;
    VIP_VI_STATE state;
    unsigned in_engine; /* operations whose completions are yet to come */
    struct ptag *ptag;
    VIP_VI_ATTRIBUTES attributes;
    struct queue send, recv;

    struct session *session;
    bool disconnecting;     /* in VIP_STATE_ERROR only until the engine gives the buffers back */
    bool peer_to_peer;      /* `outcome` is for VipConnectPeerDone() */
    VIP_RETURN outcome;     /* of the last attempt to connect, once the VI is no longer pending */
    VIP_VI_ATTRIBUTES peer; /* as the connect or accept stated them */
    struct waiters waiters; /* for a change of state */
};

static inline bool vi_reliable(const struct vi *vi)
{
    return vi->attributes.ReliabilityLevel != VIP_SERVICE_UNRELIABLE;
}

/* Raises the asynchronous error @code, about @desc unless that is NULL. @op is a VIP_STATUS_OP_* value. */
void vi_raise(struct vi *vi, VIP_ERROR_CODE code, VIP_DESCRIPTOR *desc, uint32_t op);

/* Takes a connected VI to VIP_STATE_ERROR. Advance both queues afterwards, with vi_advance(). */
void vi_break(struct vi *vi);

/* Closes the connection of @vi, if it has one. What the engine has been given is still delivered. */
void vi_hang_up(struct vi *vi);

/* Takes every buffer back from a connection that vi_hang_up() has closed. */
void vi_abort(struct vi *vi);

/* Advances both queues, and makes the VI idle if it was only waiting for the engine to let go. */
void vi_advance(struct vi *vi);

void vi_release(struct vi *vi);

/* Returns VIP_SUCCESS if two VIs can be connected, or else the code for what differs. */
VIP_RETURN attributes_compare(const VIP_VI_ATTRIBUTES *one, const VIP_VI_ATTRIBUTES *other);

/* ---- Connecting (connect.c) ---- */

/* Takes in news of a connection or a request for one. */
void connection_news(struct nic *nic, const struct vd_completion *news);

/* Turns down the requests of a NIC that is closing, and forgets its sessions. */
void connections_release(struct nic *nic);

#endif
