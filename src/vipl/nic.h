/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A NIC handle: one worker, whose lock also guards all that is made through the handle, and what those objects share:
 * handles, waiting, and the thread that runs the program's handlers. Hold the lock for every function that takes a NIC.
 */
#ifndef VIPL_NIC_H
#define VIPL_NIC_H

#include "viaduct.h"
#include "vipl.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

#define HOST_LEN 6 /* an IPv4 address and the port of its directory, in network order */

/* Limits, for each NIC handle. */
#define MAX_TRANSFER (1UL << 30) /* programs keep it in an int */
#define MAX_SEGMENTS 252
#define MAX_QUEUED (1U << 17)   /* descriptors in one queue */
#define MAX_RECEIVES (1U << 20) /* incomplete receives in all queues */
#define MAX_OBJECTS (1U << 16)  /* VIs, completion queues and tags, each */
#define MAX_CQ_ENTRIES (1U << 20)
#define MAX_NOTICES (1U << 20) /* notifications asked for and not yet delivered */
#define MAX_ERRORS (1U << 16)  /* errors waiting for the handler */

/* ---- Handles (handle.c) ---- */

enum kind { KIND_NIC, KIND_VI, KIND_CQ, KIND_REQUEST, KIND_COUNT };

/* The start of every object that the program has a pointer to. Its memory is never freed, so a stale one is caught. */
struct handle {
    atomic_uint stamp; /* handle_epoch plus its kind while it is live */
    atomic_uint life;  /* rises each time it dies */
    struct nic *nic;
    LIST_ENTRY(handle) link; /* among its NIC's of that kind; for a NIC, among the process's */
    STAILQ_ENTRY(handle) spare;
};

LIST_HEAD(handles, handle);

extern unsigned handle_epoch; /* changes in a child after fork() */

/* Returns a live, zeroed object of @nic, or NULL. A NIC is made with @nic NULL and is not live until handle_open(). */
void *handle_create(struct nic *nic, enum kind kind, size_t size);
void handle_open(struct handle *nic);

/* Refuses new calls on @handle. For a NIC, hold no lock. Returns false if it was dead already. */
bool handle_kill(struct handle *handle, enum kind kind);

/* Kills @handle if it is not a NIC's, and gives up its memory. */
void handle_destroy(struct handle *handle, enum kind kind);

/* Calls @visit for each open NIC, which stays open meanwhile. */
void handle_each_nic(void (*visit)(struct nic *nic));

static inline bool handle_is(const void *pointer, enum kind kind)
{
    const struct handle *handle = pointer;
    return handle && atomic_load_explicit(&handle->stamp, memory_order_relaxed) == handle_epoch + kind;
}

/* ---- Waiting (progress.c) ---- */

#define NEVER UINT64_MAX

/* The threads that wait for a change in one object. */
LIST_HEAD(waiters, waiter);

/* Returns the deadline for a VIPL time-out. */
uint64_t deadline_after(VIP_ULONG timeout_ms);

/* Waits for @semaphore, but may return early. Do not hold the lock. */
void sleep_on(sem_t *semaphore, uint64_t deadline);

/*
 * Makes progress, without the lock, until wake() or @deadline.
 * Returns VIP_SUCCESS; VIP_TIMEOUT; or VIP_INVALID_PARAMETER if the object is gone and must not be touched again.
 */
VIP_RETURN nic_wait(struct nic *nic, struct waiters *on, uint64_t deadline);

void waiters_wake(struct nic *nic, struct waiters *on);

static inline void wake(struct nic *nic, struct waiters *on)
{
    if (!LIST_EMPTY(on))
        waiters_wake(nic, on);
}

/* Tells those who wait that the object is gone. */
void waiters_dismiss(struct nic *nic, struct waiters *on);

/* Dismisses every waiter of @nic and returns once they have left. */
void nic_dismiss_waiters(struct nic *nic);

#define BATCH 32

/* Takes in @count completions and, if that is a whole batch, those behind them. */
void nic_take_in(struct nic *nic, struct vd_completion batch[BATCH], int count);

/* ---- Handlers (handlers.c) ---- */

/* A call of one of the program's handlers: asked for, and then due. */
struct notice {
    STAILQ_ENTRY(notice) link;
    enum { NOTICE_QUEUE, NOTICE_CQ, NOTICE_ERROR } kind;
    void *context;
    void (*on_descriptor)(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *desc);
    void (*on_entry)(void *context, VIP_NIC_HANDLE nic, VIP_VI_HANDLE vi, VIP_BOOLEAN is_recv);
    VIP_ERROR_DESCRIPTOR about; /* of any kind: the VI, CQ and descriptor */
    bool is_recv;
};

STAILQ_HEAD(notices, notice);

struct handlers {
    struct notices due;
    unsigned notice_count, error_count;
    void (*on_error)(void *context, VIP_ERROR_DESCRIPTOR *error);
    void *error_context;
    pthread_t thread;
    sem_t work;
    bool started;
    bool *closed_inside; /* on the thread's stack */
};

/* Appends a copy of @notice to @asked. Returns VIP_SUCCESS or VIP_ERROR_RESOURCE. */
VIP_RETURN notice_ask(struct nic *nic, struct notices *asked, const struct notice *notice);

/* Makes the first of @asked due. */
void notice_fire(struct nic *nic, struct notices *asked, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *desc, bool is_recv);

/* Drops all of @asked, and with a @cq also its notices that are due. */
void notices_cancel(struct nic *nic, struct notices *asked, VIP_CQ_HANDLE cq);

void nic_raise(struct nic *nic, VIP_ERROR_DESCRIPTOR error);

/* Ends the thread of a NIC that is closing. Do not hold the lock. */
void handlers_stop(struct nic *nic);

/* A line on standard error, if VIADUCT_LOG asks for any. */
void log_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* ---- The NIC (nic.c, address.c) ---- */

#define RECENT_REGIONS 256

struct nic {
    struct handle handle;
    struct vd_worker *worker;
    bool closing, exiting;

    struct region *regions;                /* by key */
    struct region *recent[RECENT_REGIONS]; /* by the key's low bits, or NULL: a third of the loads of the table */
    struct ptag *ptags;                    /* by number */
    uint64_t domain;                       /* of its regions, whose low 32 bits are the tag's number */
    unsigned scattered;                    /* incomplete descriptors with data in several regions */
    unsigned receives;                     /* incomplete */
    struct work *spare_work;

    struct handles objects[KIND_COUNT];
    unsigned object_count[KIND_COUNT];

    struct vd_listener *listener; /* made on first use */
    LIST_HEAD(, session) sessions;
    LIST_HEAD(, connect_wait) connect_waits;
    uintptr_t connect_wait_count;

    TAILQ_HEAD(, waiter) waiting;
    struct waiter *leader;  /* the one in vd_wait() */
    unsigned flushes;       /* under way at exit */
    unsigned hang_ups;      /* connections that we have closed and that are still delivering */
    struct waiters flushed; /* for those two to reach 0 */

    struct handlers handlers;

    char name[64];
    uint8_t host[HOST_LEN];
    union {
        VIP_NET_ADDRESS address;
        uint8_t bytes[sizeof(VIP_NET_ADDRESS) + HOST_LEN];
    } self;
    VIP_NET_ADDRESS *discovered[1];
};

/* Whether this thread holds a NIC's lock, or is taking it. */
extern _Thread_local bool inside_vipl;

static inline void nic_lock(struct nic *nic)
{
    inside_vipl = true;
    vd_worker_lock(nic->worker);
}

/* Returns @result. */
static inline VIP_RETURN nic_leave(struct nic *nic, VIP_RETURN result)
{
    vd_worker_unlock(nic->worker);
    inside_vipl = false;
    return result;
}

static inline void nic_unlock(struct nic *nic)
{
    nic_leave(nic, VIP_SUCCESS);
}

/* Locks and returns the NIC of @handle, or returns NULL if that is not a live one of @kind. */
static inline struct nic *nic_enter(const void *handle, enum kind kind)
{
    if (!handle_is(handle, kind))
        return NULL;
    struct nic *nic = ((const struct handle *)handle)->nic;
    nic_lock(nic);
    if (handle_is(handle, kind))
        return nic;
    nic_unlock(nic);
    return NULL;
}

/* Whether @handle is a live one of @kind that belongs to @nic. */
static inline bool nic_owns(const struct nic *nic, const void *handle, enum kind kind)
{
    return handle_is(handle, kind) && ((const struct handle *)handle)->nic == nic;
}

/* Takes in what has happened, without blocking. */
static inline void nic_progress(struct nic *nic)
{
    struct vd_completion batch[BATCH];
    const int count = vd_poll(nic->worker, batch, BATCH);
    if (count > 0)
        nic_take_in(nic, batch, count);
}

/* Finds the host address of the device @name. */
VIP_RETURN device_find(const char *name, uint8_t host[HOST_LEN]);

static inline bool host_is_loopback(const uint8_t *host)
{
    return host[0] == 127;
}

/* The host's bytes and then the discriminator's, which run past the declared array. */
static inline uint8_t *address_bytes(VIP_NET_ADDRESS *address)
{
    return (uint8_t *)address + offsetof(VIP_NET_ADDRESS, HostAddress);
}

#endif
