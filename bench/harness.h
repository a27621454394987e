/* SPDX-License-Identifier: BSD-2-Clause */
/* What the harness asks of a library: each file in backends/ defines the backend_*() functions for one. */
#ifndef BENCH_HARNESS_H
#define BENCH_HARNESS_H

#include "pair.h"

#include <stdatomic.h>
#include <stdbool.h>

#define HARNESS_DEPTH 512 /* the most sends, and the most receives, under way at once */
#define HARNESS_BATCH 128 /* completions to take at once */
#define HARNESS_TAG 1
#define CACHE_PAIR 128 /* neighbouring cache lines are fetched together */

struct harness_options {
    int side;
    bool tcp;
    bool inject;          /* viaduct, fabric: send small messages with no completion */
    bool shared;          /* viaduct: buffers from vd_alloc() */
    bool blocking;        /* socket: sleep in the kernel instead of polling */
    long idle;            /* viaduct: idle connections beside the busy one */
    const char *provider; /* fabric */
    void *commons;        /* HARNESS_COMMONS zeroed bytes that both sides map */
};

#define HARNESS_COMMONS (1U << 20)

/* Operations that have completed. The back end counts them, in any of its calls. */
extern uint64_t harness_sent, harness_received;

/* Names the library and its version. */
const char *backend_version(void);

/* Connects the two sides. */
void backend_open(const struct harness_options *options);
void backend_close(void);

/* Each posts an operation, or returns false if there is no room now. A receive is as long as its message. */
bool backend_send(void *buf, size_t len);
bool backend_recv(void *buf, size_t len);

void backend_progress(void);

/* Optional: the one block that holds all buffers. It comes from malloc unless the back end defines these. */
void *backend_alloc(size_t len);
void backend_free(void *block);

/* Returns page-aligned memory from malloc. */
void *harness_malloc(size_t len);

#endif
