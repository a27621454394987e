/* SPDX-License-Identifier: BSD-2-Clause */
/* The connection manager's state in a worker, and the small things that all of its parts use. */
#ifndef VD_VI_CM_CM_H
#define VD_VI_CM_CM_H

#include "base/worker.h"

#define VD_CM_CROWD_MAX 4096 /* of callers at a listener, members of a directory, and refusals on their way out */

/* A list that knows its length. */
struct vd_roll {
    struct vd_node list;
    size_t count;
};

/* A place on at most one roll. Zero it. */
struct vd_seat {
    struct vd_node node;
    struct vd_roll *roll;
};

static inline void vd_roll_init(struct vd_roll *roll)
{
    vd_list_init(&roll->list);
    roll->count = 0;
}

static inline void vd_seat_leave(struct vd_seat *seat)
{
    if (!seat->roll)
        return;
    vd_list_unlink(&seat->node);
    seat->roll->count--;
    seat->roll = NULL;
}

static inline void vd_seat_take(struct vd_seat *seat, struct vd_roll *roll)
{
    vd_seat_leave(seat);
    vd_list_append(&roll->list, &seat->node);
    roll->count++;
    seat->roll = roll;
}

/* Why something failed. */
struct vd_cause {
    int status;
    char text[VD_ERROR_MAX];
};

/* Returns @status. No argument may point into @cause. */
int vd_cause_set(struct vd_cause *cause, int status, const char *format, ...) VD_PRINTF(3, 4);

struct vd_cm {
    struct vd_layer layer;
    struct vd_worker *worker;
    struct vd_roll listeners;
    struct vd_roll closing; /* channels whose last packet is on its way */
    struct vd_node surveys;
};

/* Returns the worker's, made on first use, or NULL with the reason in worker->cause. */
struct vd_cm *vd_cm_get(struct vd_worker *worker);

/* Records in worker->cause why the user's @text is no address, and returns @status. */
int vd_cm_bad_address(struct vd_worker *worker, int status, const char *text, const char *why);

#endif
