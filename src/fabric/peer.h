/* SPDX-License-Identifier: BSD-2-Clause */
/* An endpoint's view of another: the connections between them, and the operations that wait for one. */
#ifndef VF_PEER_H
#define VF_PEER_H

#include "name.h"
#include "op.h"

#include <uthash.h>

enum vf_link_state {
    VF_LINK_DIALLING,  /* our request is out */
    VF_LINK_HELD,      /* the peer's request crossed ours, and waits for the outcome of that */
    VF_LINK_ACCEPTING, /* the peer has yet to confirm */
    VF_LINK_UP,
    VF_LINK_BROKEN,  /* a call has failed on it, and the engine's word of its end is on the way */
    VF_LINK_ENDED,   /* kept for the messages from it that are still unreceived */
    VF_LINK_CLOSING, /* until VD_OP_CLOSE */
};

/* One connection, whose context it is. */
struct vf_link {
    struct vf_link *prev, *next;             /* the peer's */
    struct vf_link *prev_ended, *next_ended; /* the endpoint's */
    struct vf_peer *peer;
    struct vd_conn *conn;
    enum vf_link_state state;
};

struct vf_peer {
    struct vd_conn *ready; /* the connection to post to, or NULL if there is none or something has to go first */
    uint64_t source;       /* the engine's name for it in receives */
    struct vf_link *out;   /* the one link that we transmit on, which keeps our operations in order */
    struct vf_link *links;
    struct vf_op *waiting;
    struct vf_op *stepping; /* an atomic that is under way and holds back the rest */
    int64_t dialled_us;
    fi_addr_t addr; /* for FI_SOURCE; FI_ADDR_NOTAVAIL until it is looked up */
    unsigned slots; /* entries of the endpoint's table that point here */
    bool known;     /* it is sure to have been listening once, so a refusal means that it is gone */
    struct vf_key key;
    UT_hash_handle hh;
};

/* All of these need the lock. */

/* ---- peer.c ---- */

/* Finds or makes a peer. Returns NULL without memory. */
struct vf_peer *vf_peer_named(struct vf_ep *ep, const struct vf_name *name);
/* The same for an address in the vector. Returns 0, -FI_EOPBADSTATE, -FI_EINVAL or -FI_ENOMEM. */
int vf_peer_at(struct vf_ep *ep, fi_addr_t addr, struct vf_peer **out);
/* @addr is leaving the address vector. */
void vf_peer_forget(struct vf_ep *ep, fi_addr_t addr);
/* Frees @peer if nothing refers to it. */
void vf_peer_release(struct vf_ep *ep, struct vf_peer *peer);
/* Frees them all, once the worker is gone. */
void vf_peer_free_all(struct vf_ep *ep);
/* The address of the peer at the far end of @conn, which may be NULL, or FI_ADDR_NOTAVAIL. */
fi_addr_t vf_peer_source_addr(struct vf_ep *ep, struct vd_conn *conn);

/* Posts any transmit, or queues it until it can be. Returns what the libfabric call does. */
ssize_t vf_peer_submit(struct vf_ep *ep, fi_addr_t addr, const struct vf_request *request);
/* What a libfabric call returns when the engine has refused its transmit to @peer with @rc. */
ssize_t vf_peer_refused(struct vf_ep *ep, struct vf_peer *peer, int rc);
/* Posts what waits, as far as it can, and connects if need be. */
void vf_peer_drain(struct vf_ep *ep, struct vf_peer *peer);
void vf_peer_fail_waiting(struct vf_ep *ep, struct vf_peer *peer, int status);
/* Takes the completion of the transmit @op. */
void vf_peer_transmitted(struct vf_ep *ep, struct vf_op *op, const struct vd_completion *done);

/* ---- link.c ---- */

/* Whether a connection to @peer is up or on its way. */
bool vf_link_any_alive(const struct vf_peer *peer);
/* The same, or one has ended that the engine still knows by the peer's source. */
bool vf_link_any_open(const struct vf_peer *peer);
/* Starts to connect. Returns 0 or the engine's error. */
int vf_link_dial(struct vf_ep *ep, struct vf_peer *peer);
/* Stops transmitting on @link, which has ended. */
void vf_link_broken(struct vf_link *link);
/* Takes a completion that is news of a connection. */
void vf_link_event(struct vf_ep *ep, const struct vd_completion *event);

#endif
