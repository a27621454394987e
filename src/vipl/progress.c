/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Taking in the engine's completions, and blocking until one matters. Of the threads that block on a NIC one leads: it
 * is in vd_wait() and takes in completions for all. The others sleep until they are woken or their turn comes.
 */
#include "vi.h"

#include <limits.h>
#include <time.h>

#define MAX_BATCHES 4096 /* in one call, so that a flood cannot keep it for ever */
#define FOLLOWER_SPIN_NS 20000
#define NS_PER_MS 1000000
#define NS_PER_S 1000000000

struct waiter {
    LIST_ENTRY(waiter) on_object;
    TAILQ_ENTRY(waiter) on_nic;
    bool woken, dismissed, asleep;
    sem_t alarm; /* while asleep */
};

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

uint64_t deadline_after(VIP_ULONG timeout_ms)
{
    return timeout_ms >= VIP_INFINITE ? NEVER : now_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

/* Never sem_wait(): MP_Lite, for one, defines a function of that name, which would take the place of the C library's.
 */
void sleep_on(sem_t *semaphore, uint64_t deadline)
{
    const struct timespec until = {.tv_sec = (time_t)(deadline / NS_PER_S), .tv_nsec = (long)(deadline % NS_PER_S)};
    sem_clockwait(semaphore, CLOCK_MONOTONIC, &until);
}

static inline void dispatch(struct nic *nic, const struct vd_completion *batch, int count)
{
    for (int i = 0; i < count && !nic->closing; i++) {
        if (batch[i].op == VD_OP_FLUSH) {
            nic->flushes--;
            wake(nic, &nic->flushed);
        } else if (batch[i].op < VD_OP_REQUEST) {
            queue_complete(nic, &batch[i]);
        } else {
            connection_news(nic, &batch[i]);
        }
    }
}

void nic_take_in(struct nic *nic, struct vd_completion batch[BATCH], int count)
{
    for (int round = 1;; round++) {
        dispatch(nic, batch, count);
        if (count < BATCH || round == MAX_BATCHES)
            return;
        count = vd_poll(nic->worker, batch, BATCH);
    }
}

static void rouse(struct nic *nic, struct waiter *waiter)
{
    if (waiter == nic->leader)
        vd_worker_wake(nic->worker);
    else if (waiter->asleep)
        sem_post(&waiter->alarm);
}

void waiters_wake(struct nic *nic, struct waiters *on)
{
    for (struct waiter *waiter = LIST_FIRST(on); waiter; waiter = LIST_NEXT(waiter, on_object)) {
        if (!waiter->woken)
            rouse(nic, waiter);
        waiter->woken = true;
    }
}

static void dismiss(struct nic *nic, struct waiter *waiter)
{
    if (waiter->dismissed)
        return;
    LIST_REMOVE(waiter, on_object);
    waiter->woken = waiter->dismissed = true;
    rouse(nic, waiter);
}

void waiters_dismiss(struct nic *nic, struct waiters *on)
{
    while (!LIST_EMPTY(on))
        dismiss(nic, LIST_FIRST(on));
}

void nic_dismiss_waiters(struct nic *nic)
{
    for (struct waiter *waiter = TAILQ_FIRST(&nic->waiting); waiter; waiter = TAILQ_NEXT(waiter, on_nic))
        dismiss(nic, waiter);
    while (!TAILQ_EMPTY(&nic->waiting)) {
        nic_unlock(nic);
        nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS / 10}, NULL);
        nic_lock(nic);
    }
}

static void lead(struct nic *nic, struct waiter *self, uint64_t left_ns)
{
    const uint64_t left_ms = left_ns / NS_PER_MS + (left_ns % NS_PER_MS != 0);
    struct vd_completion batch[BATCH];
    nic->leader = self;
    const int count = vd_wait(nic->worker, batch, BATCH, left_ms > INT_MAX ? INT_MAX : (int)left_ms);
    nic->leader = NULL;
    nic_take_in(nic, batch, count);
}

/* A leader that waits for something rare is asleep, and waking it and then us would cost far more than a message. */
static void spin(struct nic *nic, const struct waiter *self)
{
    const uint64_t until = now_ns() + FOLLOWER_SPIN_NS;
    for (bool more = true; more && !self->woken; nic_progress(nic)) {
        nic_unlock(nic);
        more = now_ns() < until;
        nic_lock(nic);
    }
}

static void follow(struct nic *nic, struct waiter *self, uint64_t deadline)
{
    sem_init(&self->alarm, 0, 0);
    self->asleep = true;
    nic_unlock(nic);
    sleep_on(&self->alarm, deadline);
    nic_lock(nic);
    self->asleep = false;
    sem_destroy(&self->alarm);
}

VIP_RETURN nic_wait(struct nic *nic, struct waiters *on, uint64_t deadline)
{
    if (nic->closing)
        return VIP_INVALID_PARAMETER;
    struct waiter self = {.woken = false};
    LIST_INSERT_HEAD(on, &self, on_object);
    TAILQ_INSERT_TAIL(&nic->waiting, &self, on_nic);
    if (nic->leader)
        spin(nic, &self);
    while (!self.woken) {
        const uint64_t now = deadline == NEVER ? 0 : now_ns();
        if (now >= deadline)
            break;
        if (nic->leader)
            follow(nic, &self, deadline);
        else
            lead(nic, &self, deadline - now);
    }
    TAILQ_REMOVE(&nic->waiting, &self, on_nic);
    if (!nic->leader && !TAILQ_EMPTY(&nic->waiting))
        rouse(nic, TAILQ_FIRST(&nic->waiting));
    if (self.dismissed)
        return VIP_INVALID_PARAMETER;
    LIST_REMOVE(&self, on_object);
    return self.woken ? VIP_SUCCESS : VIP_TIMEOUT;
}
