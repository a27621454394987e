/* SPDX-License-Identifier: BSD-2-Clause */
/* A connection: the protocol state of flow.h joined to a link, a timer and the queues of messages. */
#ifndef VD_SMBD_CONN_H
#define VD_SMBD_CONN_H

#include "link/link.h"
#include "smbd/flow.h"

#include <errno.h>

/* All of a worker's connections and listeners. */
struct vd_smbd_layer {
    struct vd_layer layer;
    struct vd_node conns, listeners;
};

/* A message in one of the queues. */
struct vd_smbd_parcel {
    struct vd_node node;
    struct vd_smbd_message message; /* outgoing, `invalidated` is the peer's token */
    size_t done;                    /* bytes sent, or reassembled */
    uint8_t bytes[];
};

struct vd_smbd_queue {
    struct vd_node parcels;
    size_t count;
    size_t size; /* of the parcels, with their overhead */
};

struct vd_smbd_conn {
    struct vd_node node; /* in the layer */
    struct vd_worker *worker;
    struct vd_link *link;     /* NULL until it is up, and once the connection has ended */
    struct vd_smbd_opts opts; /* with the defaults filled in */
    struct vd_smbd_flow flow;
    struct vd_smbd_request request;
    struct vd_smbd_response response;

    /* Its life. It is freed by its task, never inside a call that might still use it. */
    int status; /* -EINPROGRESS, 0, or why it ended */
    bool negotiated;
    bool released;  /* the user has no handle to it, and never will */
    bool lingering; /* the link is closing */
    unsigned holds; /* the layer, blocked calls and queued events */
    struct vd_task task;
    struct vd_event ready, closed;
    bool ready_queued, message_announced, room_wanted, flush_wanted;
    struct vd_smbd_dial *dial;         /* a client's, until its link is up */
    struct vd_smbd_listener *listener; /* a server's, until it is accepted */
    struct vd_node backlog_node;

    /* One timer serves the negotiation, the keepalive and the close in turn. */
    struct vd_timer timer;
    uint64_t heard_at;
    bool probing, overdue;

    struct vd_smbd_queue outbox, inbox;
    bool output_lost;               /* the connection ended with messages in the outbox */
    struct vd_smbd_parcel *partial; /* being reassembled */
    uint32_t invalidated;           /* for that message */
    uint8_t *staging;               /* for a Send that the link delivers in two parts */
    size_t staged;
    struct vd_link_op send_op; /* for a Send that is long or invalidates */
    uint8_t *send_copy;        /* its bytes; NULL while it is not posted */
    bool link_busy;            /* it takes no Send until it says so */
    uint64_t transfers_sent, transfers_received;

    struct vd_node buffers, rdmas;
    unsigned rdma_count;

    /* Manual mode. */
    struct vd_smbd_queue raw;
    uint32_t posted;  /* receives, those filled and waiting in `raw` included */
    unsigned driving; /* calls of vd_smbd_send() and vd_smbd_recv() under way */

    enum vd_link_kind kind;
    uint8_t local[VD_ADDR_MAX], peer[VD_ADDR_MAX];
    char name[VD_ADDR_TEXT_MAX]; /* of the peer */
    char error[VD_ERROR_MAX];
};

static inline bool vd_smbd_ended(const struct vd_smbd_conn *conn)
{
    return conn->status != 0 && conn->status != -EINPROGRESS;
}

static inline bool vd_smbd_manual(const struct vd_smbd_conn *conn)
{
    return conn->opts.flags & VD_SMBD_MANUAL;
}

/* The size of a receive buffer. The negotiate messages may be padded to 512 bytes. */
static inline uint32_t vd_smbd_receive_room(const struct vd_smbd_opts *opts)
{
    return vd_max(opts->receive_size, 512);
}

/* ---- options.c ---- */

/* Checks the caller's options and fills in the defaults. Returns 0 or an error, with its cause in the worker. */
int vd_smbd_opts_read(struct vd_worker *worker, const struct vd_smbd_opts *theirs, bool server,
                      struct vd_smbd_opts *out);
struct vd_link_opts vd_smbd_link_opts(const struct vd_smbd_opts *opts);
/* The link that @addr or VIADUCT_LINK forces, or VD_LINK_AUTO. */
enum vd_link_kind vd_smbd_forced_link(const struct vd_worker *worker, const struct vd_addr *addr);

/* ---- layer.c ---- */

/* Returns the worker's, made on first use, or NULL if memory is short. */
struct vd_smbd_layer *vd_smbd_layer(struct vd_worker *worker);

/* ---- timer.c ---- */

void vd_smbd_timer_start(struct vd_smbd_conn *conn, uint32_t ms);
void vd_smbd_timer_fired(struct vd_timer *timer);
/* A Data Transfer has arrived, so the peer is alive. */
void vd_smbd_heard(struct vd_smbd_conn *conn);

/* ---- conn.c ---- */

/* Returns NULL if memory is short. */
struct vd_smbd_conn *vd_smbd_conn_create(struct vd_worker *worker, const struct vd_smbd_opts *opts);

extern const struct vd_link_handler vd_smbd_link_handler;

/* Takes over a link that is up. The connection may end in it. */
void vd_smbd_attach(struct vd_smbd_conn *conn, struct vd_link *link);
void vd_smbd_establish(struct vd_smbd_conn *conn);
/* Ends the connection at once. Only the first cause is kept. */
void vd_smbd_end(struct vd_smbd_conn *conn, int status, const char *format, ...) VD_PRINTF(3, 4);
/* As vd_smbd_close(). */
void vd_smbd_release(struct vd_smbd_conn *conn);
/* Takes a connection that has ended and is released out of the layer. It is freed once nothing holds it. */
void vd_smbd_finish(struct vd_smbd_conn *conn);
/* Queues VD_OP_SMBD_READY, if events are wanted. */
void vd_smbd_announce(struct vd_smbd_conn *conn);
void vd_smbd_log(const struct vd_smbd_conn *conn, const char *format, ...) VD_PRINTF(2, 3);

/* Every public call on a connection runs between these, which keep it alive if another thread closes it. */
void vd_smbd_enter(struct vd_smbd_conn *conn);
int vd_smbd_leave(struct vd_smbd_conn *conn, int result);

/* The deadline for @timeout_ms, or 0 for a call that must not even make progress. */
uint64_t vd_smbd_deadline(const struct vd_smbd_opts *opts, int timeout_ms);
/* Makes progress until @ready. Returns 0, -EAGAIN, -ECANCELED after a close, or the status that ended @conn. */
int vd_smbd_wait(struct vd_smbd_conn *conn, bool (*ready)(const struct vd_smbd_conn *conn), uint64_t deadline);

/* ---- client.c and server.c ---- */

void vd_smbd_dial_succeeded(struct vd_link *link);
void vd_smbd_dial_failed(struct vd_link *link, const struct vd_link_end *end);
/* Drops the links that are still coming up. Harmless if there is no dial. */
void vd_smbd_dial_stop(struct vd_smbd_conn *conn);
void vd_smbd_take_response(struct vd_smbd_conn *conn, const uint8_t *bytes, size_t len);
void vd_smbd_take_request(struct vd_smbd_conn *conn, const uint8_t *bytes, size_t len);
void vd_smbd_leave_backlog(struct vd_smbd_conn *conn);
void vd_smbd_close_listeners(struct vd_smbd_layer *layer);

/* ---- parcel.c ---- */

struct vd_smbd_parcel *vd_smbd_parcel_create(size_t len);
void vd_smbd_queue_push(struct vd_smbd_queue *queue, struct vd_smbd_parcel *parcel);
/* Returns NULL if it is empty. */
struct vd_smbd_parcel *vd_smbd_queue_pop(struct vd_smbd_queue *queue);
void vd_smbd_queue_clear(struct vd_smbd_queue *queue);

/* ---- send.c ---- */

/* Gives the link one Send of @head and @body. Returns 0; -EAGAIN, and `link_busy` says until when; -ENOMEM. */
int vd_smbd_emit(struct vd_smbd_conn *conn, struct iovec head, struct iovec body, uint32_t invalidate, bool urgent);
void vd_smbd_on_writable(struct vd_link *link);
void vd_smbd_count_sent(struct vd_smbd_conn *conn, const struct vd_smbd_transfer *header);
/* Sends all that is due and may go. */
void vd_smbd_pump(struct vd_smbd_conn *conn);

/* ---- receive.c ---- */

void vd_smbd_on_message(struct vd_link *link, const uint8_t *data, size_t len, bool more);
void vd_smbd_on_rest(struct vd_link *link, size_t len);
void vd_smbd_take_transfer(struct vd_smbd_conn *conn, const uint8_t *bytes, size_t len, uint32_t invalidated);
void vd_smbd_trace(const struct vd_smbd_conn *conn, const char *verb, const struct vd_smbd_transfer *header);

/* ---- manual.c ---- */

void vd_smbd_take_raw(struct vd_smbd_conn *conn, const uint8_t *bytes, size_t len, uint32_t invalidated);
/* vd_smbd_wait() for vd_smbd_send() and vd_smbd_recv(): in manual mode it also works the protocol meanwhile. */
int vd_smbd_drive(struct vd_smbd_conn *conn, bool (*ready)(const struct vd_smbd_conn *conn), uint64_t deadline);

/* ---- buffer.c and rdma.c ---- */

void vd_smbd_withdraw_buffers(struct vd_smbd_conn *conn);
void vd_smbd_free_buffers(struct vd_smbd_conn *conn);
/* Once the link has let go of them. */
void vd_smbd_fail_rdmas(struct vd_smbd_conn *conn);

#endif
