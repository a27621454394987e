/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Endless random traffic for faults to strike: both ends of each connection keep sends, receives, puts, gets, atomics
 * and flushes under way, and check every byte, the order, and that each operation completes exactly once.
 */
#ifndef TESTS_SUPPORT_TRAFFIC_H
#define TESTS_SUPPORT_TRAFFIC_H

#include "support/pair.h"

#define HUB_FLOWS 64

/* The traffic on one connection. */
struct flow {
    struct vd_conn *conn;
    bool unchecked;     /* set this if the peer may send anything */
    bool established;   /* it was at some time */
    int status;         /* why the connection ended, or 0 */
    int64_t created_ns; /* by clock_ns() */
    int64_t ended_ns;   /* when the end was known and no operation was pending any more, or 0 */
    uint64_t completed; /* operations that succeeded */
    struct flow_work *work;
};

/* A worker and its flows. Fill in the settings, and then call hub_start(). */
struct hub {
    uint64_t seed;
    size_t max_len;  /* of an operation */
    bool mappable;   /* new flows take their memory from vd_alloc() */
    bool unchecked;  /* new flows are */
    bool resting;    /* start no more operations but receives, until this is cleared */
    uint32_t flags;  /* VD_CONN_* for new flows */
    uint32_t listen; /* VD_LISTEN_* */
    struct vd_worker_opts worker_opts;

    struct vd_worker *worker;
    struct vd_listener *listener;
    char address[VD_ADDR_TEXT_MAX];
    struct flow flows[HUB_FLOWS]; /* one without `work` is free */
    uint64_t completed, bytes;    /* over all flows */
};

void hub_start(struct hub *hub);

/* Accepts all who come to @address, and tells @peer, unless it is NULL, the VD_ADDR_TEXT_MAX bytes of hub->address. */
void hub_listen(struct hub *hub, const char *address, struct peer *peer);

struct flow *hub_connect(struct hub *hub, const char *address);

/* Waits up to @timeout_ms for completions, checks them and posts more. */
void hub_step(struct hub *hub, int timeout_ms);

/* Steps until @condition holds, for at most patience_ms(). */
#define hub_until(hub, condition) \
    for (const int64_t until_ = clock_ms() + patience_ms(); !(condition); hub_step(hub, 1)) \
    (clock_ms() < until_ ? (void)0 : fail_because("waited in vain until %s", #condition))

/* Steps until @flow has completed @count more operations. */
void hub_exercise(struct hub *hub, struct flow *flow, uint64_t count);

/* Steps until @peer has something to say or has gone. */
void hub_serve(struct hub *hub, struct peer *peer);

/* Calls vd_close() or vd_abort(), unless one has been called. The flow becomes free with VD_OP_CLOSE. */
void flow_close(struct flow *flow, void (*close)(struct vd_conn *conn));

void hub_destroy(struct hub *hub);

#endif
