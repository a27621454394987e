/* SPDX-License-Identifier: BSD-2-Clause */
/* Sleeping on a lock or a condition, and waking those who do. */
#include "base/lock.h"

#include "base/timer.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

static void sleep_while(atomic_uint *word, unsigned value, uint64_t deadline)
{
    const struct timespec until = vd_timespec(deadline);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, deadline == VD_NEVER ? NULL : &until, NULL,
            FUTEX_BITSET_MATCH_ANY);
}

/* Others may be asleep too, so it is taken as wanted. */
void vd_lock_wait(struct vd_lock *lock)
{
    while (atomic_exchange_explicit(&lock->state, VD_LOCK_WANTED, memory_order_acquire) != VD_LOCK_FREE)
        sleep_while(&lock->state, VD_LOCK_WANTED, VD_NEVER);
}

/* The next holder may have freed @lock by now, which the kernel does not mind. */
void vd_lock_wake(struct vd_lock *lock)
{
    syscall(SYS_futex, &lock->state, FUTEX_WAKE_PRIVATE, 1);
}

void vd_condition_wait(struct vd_condition *condition, struct vd_lock *lock, uint64_t deadline)
{
    const unsigned seen = atomic_load_explicit(&condition->broadcasts, memory_order_relaxed);
    vd_lock_give(lock);
    sleep_while(&condition->broadcasts, seen, deadline);
}

void vd_condition_broadcast(struct vd_condition *condition)
{
    condition->broadcasts++;
    syscall(SYS_futex, &condition->broadcasts, FUTEX_WAKE_PRIVATE, INT_MAX);
}
