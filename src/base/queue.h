/* SPDX-License-Identifier: BSD-2-Clause */
/* A worker's queue of completions: an array for speed, and behind it a list, so that adding never fails. */
#ifndef VD_BASE_QUEUE_H
#define VD_BASE_QUEUE_H

#include "base/list.h"
#include "viaduct.h"

#define VD_QUEUE_SLOTS 512
#define VD_QUEUE_SOFT_MAX 65536  /* with so many waiting, new sends get -EAGAIN */
#define VD_QUEUE_HARD_MAX 262144 /* with so many, the worker reads nothing from its peers */

/* Storage for one completion, inside whatever it reports on. Not to be queued again until `release`. */
struct vd_event {
    struct vd_node node;
    struct vd_completion completion;
    bool last;                               /* the queue's */
    void (*release)(struct vd_event *event); /* the queue has finished with it; may be called from vd_queue_add() */
};

struct vd_queue {
    struct vd_completion *next; /* where the next completion goes */
    struct vd_completion *end;  /* equal to `next` while the array is full or the list is in use */
    struct vd_completion *first;
    struct vd_node overflow;
    size_t overflow_count;
    struct vd_node delivered; /* events that the caller may still be looking at */
    struct vd_completion slots[VD_QUEUE_SLOTS];
};

void vd_queue_init(struct vd_queue *queue);
/* Releases every event. */
void vd_queue_clear(struct vd_queue *queue);

/* Whether the caller may fill in *queue->next++. */
static inline bool vd_queue_has_slot(const struct vd_queue *queue)
{
    return queue->next != queue->end;
}

static inline bool vd_queue_empty(const struct vd_queue *queue)
{
    return queue->first == queue->next && queue->overflow_count == 0;
}

void vd_queue_add(struct vd_queue *queue, struct vd_event *event);
/* Like vd_queue_add(), but `release` waits for the poll after the one that returns the completion. */
void vd_queue_add_last(struct vd_queue *queue, struct vd_event *event);

/* Returns how many it moved to @out. */
int vd_queue_take(struct vd_queue *queue, struct vd_completion *out, int max);

/* Whether vd_queue_take() would do nothing. */
static inline bool vd_queue_idle(const struct vd_queue *queue)
{
    return vd_queue_empty(queue) && vd_list_empty(&queue->delivered);
}

#endif
