/* SPDX-License-Identifier: BSD-2-Clause */
/* A connection over a link with no peer: the caller supplies what arrives, and reads what was sent. */
#ifndef TESTS_ENGINE_SCRIPT_LINK_H
#define TESTS_ENGINE_SCRIPT_LINK_H

#include "link/driver.h"
#include "vi/setup.h"

#define SCRIPT_PACKET_MAX 8192
#define SCRIPT_MAX_EAGER 4096
#define SCRIPT_FIRST_WINDOW_KEY 0x9e3779b2U

struct script {
    struct vd_link link;
    struct vd_worker *worker;
    struct vd_conn *conn;
    bool full;    /* nothing can be reserved, and posted ops wait */
    bool closing; /* vd_link_close() was called */
    bool gone;    /* vd_link_destroy() was */
    struct vd_node waiting;
    uint8_t reserved[SCRIPT_PACKET_MAX];
    uint8_t sent[4 * SCRIPT_PACKET_MAX]; /* packets and the bytes of writes, as far as they fit */
    size_t sent_len;
};

/* Makes a worker and an established connection. @slots is the limit on packets under way at both ends, or 0. */
void script_open(struct script *script, const struct vd_conn_opts *opts, uint32_t slots);
void script_close(struct script *script);

/* Delivers a packet, in two parts if it is longer than @split. */
void script_deliver(struct script *script, const uint8_t *packet, size_t len, size_t split);
/* Writes as the peer would. Returns whether that was allowed. */
bool script_write(struct script *script, uint32_t key, uint64_t addr, const void *data, size_t len);
/* Clears `full`, and finishes what waited. */
void script_drain(struct script *script);
void script_end(struct script *script, int status);

#endif
