/* SPDX-License-Identifier: BSD-2-Clause */
/* Posted buffers, oldest first, for the back ends that have no library to keep them. */
#ifndef BENCH_BACKENDS_QUEUE_H
#define BENCH_BACKENDS_QUEUE_H

#include "harness.h"

#include <sys/uio.h>

struct queue {
    uint64_t head, tail;
    struct iovec entries[HARNESS_DEPTH];
};

static inline bool queue_push(struct queue *queue, void *buf, size_t len)
{
    queue->entries[queue->tail++ % HARNESS_DEPTH] = (struct iovec){buf, len};
    return true;
}

/* Returns the oldest entry, or NULL. */
static inline struct iovec *queue_front(struct queue *queue)
{
    return queue->head == queue->tail ? NULL : &queue->entries[queue->head % HARNESS_DEPTH];
}

#endif
