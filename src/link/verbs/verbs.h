/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The link over an RDMA card: one reliable connected queue pair, in a protection domain of its own so that no other
 * peer can use its keys.
 *
 * connect.c makes links, link.c runs and ends them, send.c fills the send queue, window.c opens memory to the peer, and
 * pin.c keeps all of them within the locked-memory limit.
 */
#ifndef VD_LINK_VERBS_VERBS_H
#define VD_LINK_VERBS_VERBS_H

#include "link/driver.h"

#include <rdma/rdma_cma.h>

#define VD_VERBS_STAGING (128 * VD_KIB)           /* the ring that outgoing bytes are copied into */
#define VD_VERBS_STAGE_MAX (VD_VERBS_STAGING / 4) /* the most that one work request takes of it */
#define VD_VERBS_PIN_MIN (64 * VD_KIB) /* below this a copy costs less than the two system calls of pinning */

enum vd_verbs_state {
    VD_VERBS_AWAIT_ROUTE,
    VD_VERBS_AWAIT_PEER,
    VD_VERBS_UP,
    VD_VERBS_CLOSING,
    VD_VERBS_ENDED,
};

/* The last probe that a close has posted. */
enum vd_verbs_fence { VD_VERBS_FENCE_NONE, VD_VERBS_FENCE_WRITE, VD_VERBS_FENCE_READ };

/* What is kept about an entry of the send queue until it has completed. */
struct vd_verbs_work {
    struct vd_link_op *op; /* done when this entry is, or NULL */
    uint64_t staged_to;    /* the staging ring is then free up to here */
    struct ibv_mr *mr;     /* memory pinned for this entry alone, or NULL */
    void *copy;            /* a message too long for the ring, or NULL */
    const uint8_t *staged; /* where a read lands before it is copied to `sink`, or NULL */
    struct vd_cursor sink;
    bool read;
};

/* Entries and bytes are counted from the start of the link; the counts never wrap. */
struct vd_verbs_sender {
    struct vd_verbs_work *works; /* a ring of `depth` + 1; the extra entry is the probe's */
    uint32_t depth;
    uint32_t max_inline;
    uint64_t posted, signalled, retired;
    /* Reads complete in order, and so does the rest, but siw lets a later send overtake a read. */
    uint64_t sends_done, reads_done;
    uint64_t probe_done_at; /* the value of `retired` at which the last probe has been answered */

    uint8_t *staging;
    uint64_t staged, staged_signalled, staged_free;
    uint8_t *reserved;

    struct vd_node ops;  /* not yet wholly in the send queue */
    unsigned ops_posted; /* wholly in it, and not yet done */
    bool starved;        /* a reserve has failed, so `writable` is owed */
};

struct vd_verbs_link {
    struct vd_link link;
    struct vd_link_opts opts; /* with the link's own choices filled in; `from` is stale */
    enum vd_verbs_state state;
    bool iwarp;
    bool peer_is_kin;    /* the peer is this same code, on a card */
    bool can_read;       /* the peer serves reads */
    bool can_invalidate; /* the device has Send with Invalidate */
    bool can_bind;       /* and memory windows of type 2, which the peer's can invalidate */

    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq *send_cq, *recv_cq;
    uint8_t *buffers; /* the staging ring, then the receive buffers */
    struct ibv_mr *buffers_mr;
    /* iWARP: one byte that kin read as their probe, and the peer's own, whose key is 0 until it is known. */
    struct ibv_mr *beacon_mr;
    struct vd_segment peer_beacon;
    struct vd_verbs_sender sender;
    struct vd_node unbound, bound;                  /* memory windows, before and after their bind has been posted */
    atomic_uint revoked_readable, revoked_writable; /* windows that are still exposed, though their region has gone */

    struct vd_watch event_watch, cq_watch;
    struct vd_poller poller;
    struct vd_task service;
    struct vd_timer timer;

    /* An accepted link, until it is up. */
    struct vd_link_listener *listener;
    struct vd_node pending;

    bool counts_silence;   /* and so probes; an iWARP responder may not until the first message has come */
    bool heard;            /* a sign of life from the peer since the last tick */
    unsigned silent_ticks; /* in a row */
    unsigned nudges;       /* left to send; see nudge() */
    enum vd_verbs_fence fence;

    bool broken;       /* `end` is set, and `closed` follows */
    bool end_is_vague; /* and a better cause may replace it */
    struct vd_link_end end;
};

static inline struct vd_verbs_link *vd_verbs_link(struct vd_link *link)
{
    return VD_CONTAINER(link, struct vd_verbs_link, link);
}

/* The access that the memory under a read needs. On iWARP the answer arrives as a remote write. */
static inline unsigned vd_verbs_sink_access(const struct vd_verbs_link *link)
{
    return IBV_ACCESS_LOCAL_WRITE | (link->iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
}

/* ---- devices.c ---- */

void vd_verbs_features(vd_feature_fn *report, void *arg);
/* Makes the library's @fd non-blocking and ours (see base/fd.h). Returns 0 or an error. */
int vd_verbs_adopt(int *fd);
/* Returns 0, or an error with the reason in worker->cause: -ENODEV if there is no device. */
int vd_verbs_events_open(struct vd_worker *worker, struct rdma_event_channel **out);
void vd_verbs_events_close(struct rdma_event_channel *events);

/* ---- pin.c ---- */

/* Registers memory with the device. Returns NULL and sets errno on failure. Thread-safe, as are the next two. */
struct ibv_mr *vd_pin(struct ibv_pd *pd, void *buf, size_t len, unsigned access);
/* NULL is ignored. */
void vd_unpin(struct ibv_mr *mr);
/* How many bytes a transfer that can work in parts should pin at once. */
size_t vd_pin_allowance(void);
/* Puts into words, in worker->cause, that the device refused to @what with @error. Returns -@error. */
int vd_pin_fail(struct vd_worker *worker, int error, const char *what);

/* ---- link.c ---- */

/* Makes a link with an event channel and no identifier. Returns 0, or an error with the reason in worker->cause. */
int vd_verbs_create(struct vd_worker *worker, const struct vd_link_opts *opts, struct vd_verbs_link **out);
/* Makes the queues and buffers on the identifier's device, and posts the receives. Fails likewise. */
int vd_verbs_equip(struct vd_verbs_link *link);
/* The connection is established: start to poll. */
void vd_verbs_start(struct vd_verbs_link *link, bool initiator);
/* Has the link ended by the next progress call, for this cause unless it has one already. */
void vd_verbs_break(struct vd_verbs_link *link, int status, const char *format, ...) VD_PRINTF(3, 4);
/* Likewise, where the connection has gone and nothing says why. */
void vd_verbs_lost(struct vd_verbs_link *link);
/* Likewise, for a failed completion. */
void vd_verbs_failed(struct vd_verbs_link *link, enum ibv_wc_status status);

/* ---- send.c ---- */

void *vd_verbs_reserve(struct vd_link *base, size_t len);
int vd_verbs_commit(struct vd_link *base, size_t len, bool urgent);
bool vd_verbs_post(struct vd_link *base, struct vd_link_op *op);
/* Posts an empty write or read, which the peer's program never sees. Returns false if one is under way. */
bool vd_verbs_probe(struct vd_verbs_link *link, bool read);
/* Takes note of the send queue's completions, with no upcall. Returns whether there were any. */
bool vd_verbs_reap(struct vd_verbs_link *link);
/* Reaps, makes the upcalls that are due and refills the send queue. Returns whether it found work. */
bool vd_verbs_send_progress(struct vd_verbs_link *link);
/* Lets go of every op and its memory, once the queue pair has been destroyed. */
void vd_verbs_send_drop(struct vd_verbs_link *link);

/* ---- window.c ---- */

int vd_verbs_expose(struct vd_link *base, struct vd_window *window);
void vd_verbs_withdraw(struct vd_link *base, struct vd_window *window);
/* Describes in @wr the bind of the first unbound window, which is about to be posted. */
void vd_verbs_next_bind(struct vd_verbs_link *link, struct ibv_send_wr *wr);
/* Withdraws the window whose @key the peer has invalidated, and sets link->invalidated. */
void vd_verbs_invalidated(struct vd_verbs_link *link, uint32_t key);

#endif
