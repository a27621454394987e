/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The iWARP link's state, and the calls between its parts: setup.c brings a link up, receive.c and transmit.c move its
 * messages, and iwarp.c drives them from the worker and ends it. docs/iwarp.md describes the wire.
 */
#ifndef VD_LINK_IWARP_IWARP_H
#define VD_LINK_IWARP_IWARP_H

#include "link/driver.h"
#include "link/iwarp/ddp.h"
#include "link/iwarp/mpa.h"

#define VD_IWARP_PAYLOAD_MAX 64704           /* of a segment that we send: within MPA's limit, in whole cache lines */
#define VD_IWARP_BUFFER (132 * VD_KIB)       /* holds any two frames */
#define VD_IWARP_COPY_MAX (48 * VD_KIB)      /* up to this, sharing a system call is worth a copy */
#define VD_IWARP_MESSAGE_MAX (1024 * VD_MIB) /* a longer write or read is split */
#define VD_IWARP_SINK_KEY 0x100              /* responses come in order, so all our reads can name one STag */

#define VD_IWARP_PREFIX_MAX (VD_MPA_LENGTH_LEN + VD_DDP_UNTAGGED_LEN) /* of a frame, before its payload */

/*
 * Between kin, an empty Write to this STag announces a long message, whose length is its TO. Every segment but the
 * first and last then carries VD_IWARP_PAYLOAD_MAX bytes, so the receiver knows where each byte belongs before reading
 * it.
 */
#define VD_IWARP_NOTICE_KEY 0x56445401

enum vd_iwarp_state {
    VD_IWARP_AWAIT_TCP,
    VD_IWARP_AWAIT_REPLY,
    VD_IWARP_AWAIT_REQUEST,
    VD_IWARP_OPEN,
    VD_IWARP_DRAINING,  /* closing or terminating: what was queued is still going out */
    VD_IWARP_LINGERING, /* it has, and the peer's kernel is yet to acknowledge it */
    VD_IWARP_OVER,      /* `closed` is due */
    VD_IWARP_ENDED,
};

/* A link holds a buffer only while there are bytes in it, so an idle one costs little and a busy one stays in cache. */
struct vd_iwarp_buffer {
    uint8_t *bytes; /* VD_IWARP_BUFFER of them, or NULL */
    size_t start, end;
};

struct vd_iwarp_rx {
    struct vd_iwarp_buffer stage;
    /* The segment at hand. While `partial`, its frame is being placed as it arrives. */
    struct vd_ddp_header header; /* a tagged one's offset follows the bytes placed */
    size_t len, left;            /* of its payload */
    uint32_t crc;
    bool partial;
    uint64_t ahead; /* bytes of an announced message in segments yet to begin */

    uint32_t send_msn, read_msn; /* the next of each */
    bool in_send, in_write;
    size_t send_len;
    size_t shown; /* bytes of this Send that its first upcall had; 0 until then */
    uint8_t head[VD_LINK_HEAD];
    size_t response_len;

    bool heard;    /* a good frame has come */
    bool deaf;     /* input is discarded */
    bool paused;   /* the owner has had enough for this round, and the stage holds more */
    bool derailed; /* bytes behind those in the stage were lost */
    bool at_end;   /* of the peer's stream */
};

struct vd_iwarp_tx {
    struct vd_iwarp_buffer out; /* frames, or the end of one, that go before all else */
    size_t position;            /* in the stream, of the next frame */
    size_t payload_max;
    uint32_t send_msn, read_msn;

    struct vd_node queue;    /* posted ops that have not gone out in full */
    struct vd_node finished; /* sends and writes whose `done` is due */
    struct vd_node reads;    /* reads that have been asked for in full */
    uint32_t reads_out;

    struct vd_rdmap_read *requests; /* the peer's: a ring of terms.ird, made on first use */
    uint32_t first_request, request_count;

    /* The message at hand, while `partial`: from `op`, or else the response to the first request. */
    struct vd_ddp_header header;
    struct vd_link_op *op;
    size_t left;
    bool partial, in_place;

    uint8_t terminate[VD_RDMAP_TERMINATE_MAX];
    size_t terminate_len;

    unsigned round;      /* the worker's, when a message last left without waiting */
    bool corked;         /* we are in an upcall, and will flush after it */
    bool tail_waits;     /* in the kernel, until the next flush */
    bool held;           /* a responder may not send first */
    bool blocked;        /* the socket is full */
    bool wants_room;     /* `writable` is owed */
    unsigned room_round; /* the worker's, when it was last paid */
    int error;           /* nothing more can be sent; the link ends with this once its input is used up */
};

struct vd_iwarp {
    struct vd_link link;
    enum vd_iwarp_state state;
    int fd;
    struct vd_mpa_terms terms;
    struct vd_iwarp_rx rx;
    struct vd_iwarp_tx tx;
    struct vd_iwarp_pool *pool;
    struct vd_iwarp_setup *setup; /* setup.c's, until the link is up */
    struct vd_watch watch;
    struct vd_poller poller;
    bool polled;     /* counted in worker->polled_sockets */
    unsigned streak; /* polls that have found input since then */
    struct vd_task task;
    uint32_t timeout_ms;
    struct vd_timer deadline; /* of the set-up or the close */
    struct vd_timer watchdog; /* runs while the peer's kernel owes an acknowledgement */
    struct vd_timer reminder; /* nudges siw while open, looks for the last acknowledgement while lingering */
    uint32_t reminder_ms;
    bool suspect; /* the watchdog found the peer silent last time */
    struct vd_link_end end;
};

static inline struct vd_iwarp *vd_iwarp_of(struct vd_link *link)
{
    return VD_CONTAINER(link, struct vd_iwarp, link);
}

static inline struct vd_link_op *vd_iwarp_first_op(const struct vd_node *list)
{
    return vd_list_empty(list) ? NULL : VD_CONTAINER(list->next, struct vd_link_op, node);
}

/*
 * Whether a CRC may be taken over the memory of @key itself. The owner of a region may change it at any moment, which
 * would look like damage on the wire, so its bytes pass through our buffers.
 */
static inline bool vd_iwarp_steady(const struct vd_iwarp *iw, uint32_t key)
{
    return !iw->terms.crc || vd_window_is_private(&iw->link, key);
}

/* ---- iwarp.c ---- */

/* Makes a link with no socket yet, or returns NULL. */
struct vd_iwarp *vd_iwarp_create(struct vd_worker *worker, const struct vd_link_opts *opts);
/* The terms are agreed. */
void vd_iwarp_open(struct vd_iwarp *iw, bool initiator);
/* Has the worker report the events that the link's state calls for. */
void vd_iwarp_watch(struct vd_iwarp *iw);
/* Starts the watchdog. */
void vd_iwarp_await_ack(struct vd_iwarp *iw);

/* These make no upcall and no system call. The first cause is the one reported. */
void vd_iwarp_fail(struct vd_iwarp *iw, int status, const char *format, ...) VD_PRINTF(3, 4);
/* Answers the peer's fault with a Terminate. @segment may be NULL; @refused is as in struct vd_link_end. */
void vd_iwarp_terminate(struct vd_iwarp *iw, enum vd_rdmap_cause cause, const uint8_t *segment, size_t len,
                        unsigned refused);

/* ---- setup.c ---- */

void vd_iwarp_setup_ready(struct vd_iwarp *iw);
/* Frees iw->setup, if any. */
void vd_iwarp_setup_drop(struct vd_iwarp *iw);

/* ---- pool.c ---- */

/* Returns the worker's spare buffers, or NULL for want of memory. */
struct vd_iwarp_pool *vd_iwarp_pool(struct vd_worker *worker);
/* Makes sure that @buffer has its bytes, or fails the link. */
bool vd_iwarp_buffer_take(struct vd_iwarp *iw, struct vd_iwarp_buffer *buffer);
/* Gives them back if it is empty. */
void vd_iwarp_buffer_give(struct vd_iwarp *iw, struct vd_iwarp_buffer *buffer);

/* ---- receive.c, which does no I/O ---- */

#define VD_IWARP_PLAN_FRAMES 8

/* Where the next bytes of the stream belong. */
struct vd_iwarp_plan {
    size_t frames; /* whose payload goes straight into place */
    size_t count;
    struct iovec iov[VD_IOV_MAX + 2 * VD_IWARP_PLAN_FRAMES];
};

/* The stage must have its bytes. Follow it with one non-blocking read at most, and vd_iwarp_received(). */
void vd_iwarp_plan(struct vd_iwarp *iw, struct vd_iwarp_plan *plan);
/* Takes in the @len bytes that were read, and makes the upcalls for them. */
void vd_iwarp_received(struct vd_iwarp *iw, const struct vd_iwarp_plan *plan, size_t len);
/* Goes on with what is staged, after a pause. */
void vd_iwarp_deliver(struct vd_iwarp *iw);
bool vd_iwarp_between_messages(const struct vd_iwarp *iw);
/* The Terminate's cause for an error of vd_link_acquire() with @right. */
enum vd_rdmap_cause vd_iwarp_access_cause(int status, unsigned right);

/* ---- transmit.c, which makes no upcall ---- */

void *vd_iwarp_reserve(struct vd_link *link, size_t len);
int vd_iwarp_commit(struct vd_link *link, size_t len, bool urgent);
bool vd_iwarp_post(struct vd_link *link, struct vd_link_op *op);
void vd_iwarp_flush(struct vd_link *link);
/* Sends what is queued, as far as the socket takes it. */
void vd_iwarp_transmit(struct vd_iwarp *iw);
/* Sets tx.payload_max for the peer and the path. */
void vd_iwarp_size_segments(struct vd_iwarp *iw);
/* Sends an empty Write, which means nothing. */
void vd_iwarp_nudge(struct vd_iwarp *iw);
/* Whether any vd_link_reserve() would succeed. */
bool vd_iwarp_writable(const struct vd_iwarp *iw);
bool vd_iwarp_drained(const struct vd_iwarp *iw);

#endif
