/* SPDX-License-Identifier: BSD-2-Clause */
/* Sleeping on a completion queue or a counter. */
#include "endpoint.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SPIN_US 20 /* about the cost of sleeping and being woken */

bool vf_wait_supported(enum fi_wait_obj wait_obj)
{
    return wait_obj == FI_WAIT_NONE || wait_obj == FI_WAIT_UNSPEC || wait_obj == FI_WAIT_FD ||
           wait_obj == FI_WAIT_YIELD;
}

int vf_wait_control(int fd, int command, void *arg)
{
    if (command == FI_GETWAITOBJ) {
        *(enum fi_wait_obj *)arg = fd < 0 ? FI_WAIT_NONE : FI_WAIT_FD;
        return 0;
    }
    if (command != FI_GETWAIT)
        return -FI_ENOSYS;
    if (fd < 0)
        return -FI_ENODATA;
    *(int *)arg = fd;
    return 0;
}

int vf_waitable_control(struct fid *fid, int command, void *arg)
{
    return vf_wait_control(((struct vf_waitable *)fid)->fd, command, arg);
}

static int watch(struct vf_waitable *waitable, int fd)
{
    struct epoll_event event = {.events = EPOLLIN};
    return epoll_ctl(waitable->fd, EPOLL_CTL_ADD, fd, &event) == 0 ? 0 : -errno;
}

static void close_descriptors(struct vf_waitable *waitable)
{
    if (waitable->fd >= 0)
        close(waitable->fd);
    if (waitable->bell >= 0)
        close(waitable->bell);
}

int vf_waitable_open(struct vf_waitable *waitable, struct vf_domain *domain, enum fi_wait_obj wait_obj)
{
    if (!vf_wait_supported(wait_obj))
        return -FI_ENOSYS;
    waitable->fd = waitable->bell = -1;
    if (wait_obj != FI_WAIT_NONE) {
        waitable->fd = epoll_create1(EPOLL_CLOEXEC);
        waitable->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        const int rc = waitable->fd < 0 || waitable->bell < 0 ? -errno : watch(waitable, waitable->bell);
        if (rc != 0) {
            close_descriptors(waitable);
            return rc;
        }
    }
    pthread_condattr_t attr;
    pthread_condattr_init(&attr);
    pthread_condattr_setclock(&attr, CLOCK_MONOTONIC);
    pthread_cond_init(&waitable->turn, &attr);
    pthread_condattr_destroy(&attr);
    waitable->domain = domain;
    domain->users++;
    return 0;
}

int vf_waitable_close(struct vf_waitable *waitable)
{
    vf_lock(waitable->domain);
    const bool busy = waitable->users > 0;
    vf_waitable_awake(waitable);
    vf_unlock(waitable->domain);
    if (busy)
        return -FI_EBUSY;
    close_descriptors(waitable);
    pthread_cond_destroy(&waitable->turn);
    free(waitable->eps);
    waitable->domain->users--;
    return 0;
}

static unsigned index_of(const struct vf_waitable *waitable, const struct vf_ep *ep)
{
    unsigned i = 0;
    while (i < waitable->ep_count && waitable->eps[i] != ep)
        i++;
    return i;
}

int vf_waitable_add(struct vf_waitable *waitable, struct vf_ep *ep)
{
    if (index_of(waitable, ep) < waitable->ep_count)
        return 0;
    struct vf_ep **eps = reallocarray(waitable->eps, waitable->ep_count + 1, sizeof(*eps));
    if (!eps)
        return -FI_ENOMEM;
    waitable->eps = eps;
    eps[waitable->ep_count++] = ep;
    if (vf_waitable_has_sleeper(waitable)) /* it has yet to arm this worker */
        vf_waitable_ring(waitable);
    return 0;
}

void vf_waitable_remove(struct vf_waitable *waitable, struct vf_ep *ep)
{
    const unsigned i = index_of(waitable, ep);
    if (i == waitable->ep_count)
        return;
    if (i < waitable->watched) {
        epoll_ctl(waitable->fd, EPOLL_CTL_DEL, vd_worker_fd(ep->worker), NULL);
        waitable->watched--;
    }
    memmove(&waitable->eps[i], &waitable->eps[i + 1], (--waitable->ep_count - i) * sizeof(*waitable->eps));
}

void vf_waitable_progress(struct vf_waitable *waitable)
{
    for (unsigned i = 0; i < waitable->ep_count; i++)
        vf_ep_progress(waitable->eps[i]);
}

void vf_waitable_ring(struct vf_waitable *waitable)
{
    eventfd_write(waitable->bell, 1);
    waitable->rung = true;
}

void vf_waitable_announce(struct vf_waitable *waitable)
{
    waitable->news = true;
    if (vf_waitable_has_sleeper(waitable) && !waitable->rung)
        vf_waitable_ring(waitable);
}

void vf_waitable_awake(struct vf_waitable *waitable)
{
    waitable->domain->sleepers -= waitable->promised;
    waitable->promised = false;
}

static void silence(struct vf_waitable *waitable)
{
    eventfd_t ignored;
    if (atomic_exchange(&waitable->rung, false))
        eventfd_read(waitable->bell, &ignored);
}

/* A worker whose descriptor has been asked for does more on each call, so that waits until someone sleeps. */
static bool arm_workers(struct vf_waitable *waitable)
{
    for (; waitable->watched < waitable->ep_count; waitable->watched++)
        if (watch(waitable, vd_worker_fd(waitable->eps[waitable->watched]->worker)) != 0)
            return false;
    for (unsigned i = 0; i < waitable->ep_count; i++)
        if (vd_worker_arm(waitable->eps[i]->worker) != 0)
            return false;
    return true;
}

int vf_waitable_trywait(struct vf_waitable *waitable)
{
    if (waitable->fd < 0)
        return -FI_EINVAL;
    vf_lock(waitable->domain);
    vf_waitable_awake(waitable);
    if (!waitable->blocked)
        silence(waitable);
    vf_waitable_progress(waitable);
    waitable->promised = !waitable->news && arm_workers(waitable);
    waitable->domain->sleepers += waitable->promised;
    const int rc = waitable->promised ? 0 : -FI_EAGAIN;
    if (waitable->fid.fclass == FI_CLASS_CNTR) /* one refusal a change; a queue refuses until it is read empty */
        waitable->news = false;
    vf_unlock(waitable->domain);
    return rc;
}

/* One thread sleeps on the descriptor, so that no other can silence the bell under it. The rest wait their turn. */
static int sleep_on_descriptor(struct vf_waitable *waitable, int timeout_ms)
{
    struct vf_domain *domain = waitable->domain;
    if (!arm_workers(waitable))
        return 0;
    struct pollfd wait = {.fd = waitable->fd, .events = POLLIN};
    waitable->blocked = true;
    domain->sleepers++;
    vf_unlock(domain);
    const int ready = poll(&wait, 1, timeout_ms);
    vf_lock(domain);
    domain->sleepers--;
    waitable->blocked = false;
    pthread_cond_broadcast(&waitable->turn);
    return ready < 0 ? -FI_EINTR : 0;
}

static void wait_for_turn(struct vf_waitable *waitable, int64_t deadline_us)
{
    const struct timespec until = {.tv_sec = deadline_us / 1000000, .tv_nsec = deadline_us % 1000000 * 1000};
    pthread_cond_timedwait(&waitable->turn, &waitable->domain->lock, &until);
}

int vf_waitable_wait(struct vf_waitable *waitable, bool (*done)(struct vf_waitable *waitable, const void *arg),
                     const void *arg, int timeout_ms)
{
    if (waitable->fd < 0)
        return -FI_EINVAL;
    vf_waitable_awake(waitable);
    const int64_t start = vf_now_us();
    const int64_t deadline = timeout_ms < 0 ? INT64_MAX : start + (int64_t)timeout_ms * 1000;
    for (;;) {
        if (!waitable->blocked)
            silence(waitable);
        vf_waitable_progress(waitable);
        if (done(waitable, arg))
            return 0;
        const int64_t now = vf_now_us();
        if (now >= deadline)
            return -FI_ETIMEDOUT;
        if (waitable->blocked) {
            wait_for_turn(waitable, deadline);
        } else if (now - start < SPIN_US) {
            vf_unlock(waitable->domain); /* for a thread that wants to post */
            vf_lock(waitable->domain);
        } else if (sleep_on_descriptor(waitable, timeout_ms < 0 ? -1 : (int)((deadline - now + 999) / 1000)) != 0) {
            return -FI_EINTR;
        }
    }
}
