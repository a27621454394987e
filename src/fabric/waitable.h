/* SPDX-License-Identifier: BSD-2-Clause */
/* What completion queues and counters share: the endpoints that feed them, and sleeping until those have news. */
#ifndef VF_WAITABLE_H
#define VF_WAITABLE_H

#include "provider.h"

struct vf_ep;

struct vf_waitable {
    /* First, so that a pointer to the fid is a pointer to this and to the queue or counter that begins with this. */
    union {
        struct fid fid;
        struct fid_cq cq;
        struct fid_cntr cntr;
    };
    struct vf_domain *domain;
    struct vf_ep **eps; /* those that are bound to it and enabled */
    unsigned ep_count;
    unsigned watched; /* the first so many have their worker in `fd` */
    unsigned users;   /* bindings and poll sets */
    bool news;        /* a queue has entries; a counter has changed since it was last read */
    bool blocked;     /* a thread is asleep on `fd` in vf_waitable_wait() */
    bool promised;    /* fi_trywait() has told the application that it may sleep on `fd` */
    atomic_bool rung;
    int fd;   /* epoll over `bell` and the endpoints' workers; -1 with FI_WAIT_NONE */
    int bell; /* an eventfd, for news that another call has taken from a worker */
    pthread_cond_t turn;
};

static inline struct vf_waitable *vf_waitable_of(struct fid *fid)
{
    return fid->fclass == FI_CLASS_CQ || fid->fclass == FI_CLASS_CNTR ? (struct vf_waitable *)fid : NULL;
}

VF_INLINE bool vf_waitable_has_sleeper(const struct vf_waitable *waitable)
{
    return waitable->blocked || waitable->promised;
}

bool vf_wait_supported(enum fi_wait_obj wait_obj);
/* fi_control() for an object whose descriptor is @fd. */
int vf_wait_control(int fd, int command, void *arg);

/* These take the domain's lock themselves. vf_waitable_close() returns -FI_EBUSY while the object is in use. */
int vf_waitable_open(struct vf_waitable *waitable, struct vf_domain *domain, enum fi_wait_obj wait_obj);
int vf_waitable_close(struct vf_waitable *waitable);
int vf_waitable_control(struct fid *fid, int command, void *arg);
int vf_waitable_trywait(struct vf_waitable *waitable);

/* Makes `fd` readable. Safe without the lock. */
void vf_waitable_ring(struct vf_waitable *waitable);

/* The rest need the lock. Adding an endpoint twice, or removing one that is not there, does nothing. */
int vf_waitable_add(struct vf_waitable *waitable, struct vf_ep *ep);
void vf_waitable_remove(struct vf_waitable *waitable, struct vf_ep *ep);
void vf_waitable_progress(struct vf_waitable *waitable);
void vf_waitable_announce(struct vf_waitable *waitable);
/* The application is reading, so it is no longer asleep on the strength of fi_trywait(). */
void vf_waitable_awake(struct vf_waitable *waitable);

/*
 * Makes progress, and sleeps without the lock, until @done holds.
 * Returns 0; -FI_ETIMEDOUT; -FI_EINTR after a signal handler; -FI_EINVAL with FI_WAIT_NONE.
 */
int vf_waitable_wait(struct vf_waitable *waitable, bool (*done)(struct vf_waitable *waitable, const void *arg),
                     const void *arg, int timeout_ms);

#endif
