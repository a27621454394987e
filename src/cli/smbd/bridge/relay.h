/* SPDX-License-Identifier: BSD-2-Clause */
/* One client's way through the bridge: a TCP socket and an SMB Direct connection. */
#ifndef CLI_SMBD_BRIDGE_RELAY_H
#define CLI_SMBD_BRIDGE_RELAY_H

#include "rewrite.h"
#include "smbd/smbd.h"

#include <sys/queue.h>

#define TCP_TARGETS_MAX 16

struct relay;

struct bridge {
    enum rewrite_mode mode;
    struct vd_worker *worker;
    struct vd_smbd_opts opts;
    int epoll_fd; /* a relay's socket is in it, edge-triggered, with the relay as its data */
    uint32_t timeout_ms;
    bool verbose;
    const char *to;                                   /* the server, without its scheme */
    struct sockaddr_storage targets[TCP_TARGETS_MAX]; /* its addresses, if it is on TCP */
    size_t target_count;
    LIST_HEAD(, relay) relays;
};

/* Each starts a relay for a new client. The second returns false if none waits. */
void relay_from_tcp(struct bridge *bridge, int fd, const struct sockaddr *client);
bool relay_from_smbd(struct bridge *bridge, struct vd_smbd_listener *listener);

/* Moves whatever can move. */
void relay_run(struct relay *relay);
/* Takes a completion whose context is a relay. VD_OP_SMBD_CLOSE frees it. */
void relay_complete(const struct vd_completion *done);

/* Ends every relay. Each is freed by its completion. */
void relay_stop_all(struct bridge *bridge);

#endif
