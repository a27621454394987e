/* SPDX-License-Identifier: BSD-2-Clause */
/* The memory behind handles, kept for objects of the same kind so that a stale or inherited handle is refused. */
#include "nic.h"

#include <stdlib.h>
#include <string.h>

#define QUARANTINE 64 /* deaths of its kind before a handle's value comes back */

unsigned handle_epoch = 0x56495000;

static struct pool {
    STAILQ_HEAD(, handle) spare;
    unsigned count;
} pools[KIND_COUNT];

static struct handles nics;

/* The order of locking is nics_lock, a NIC's, pools_lock. */
static pthread_mutex_t nics_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;

static void before_fork(void)
{
    pthread_mutex_lock(&pools_lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&pools_lock);
}

static void in_child(void)
{
    pthread_mutex_unlock(&pools_lock);
    /* Not taken before the fork, since its holder may be waiting for a NIC that the engine has locked for the fork. */
    pthread_mutex_init(&nics_lock, NULL);
    handle_epoch += KIND_COUNT;
}

__attribute__((constructor)) static void prepare_pools(void)
{
    for (int kind = 0; kind < KIND_COUNT; kind++)
        STAILQ_INIT(&pools[kind].spare);
    pthread_atfork(before_fork, in_parent, in_child);
}

static struct handle *take_spare(struct pool *pool)
{
    struct handle *handle = NULL;
    pthread_mutex_lock(&pools_lock);
    if (pool->count > QUARANTINE) {
        handle = STAILQ_FIRST(&pool->spare);
        STAILQ_REMOVE_HEAD(&pool->spare, spare);
        pool->count--;
    }
    pthread_mutex_unlock(&pools_lock);
    return handle;
}

void *handle_create(struct nic *nic, enum kind kind, size_t size)
{
    if (nic && (nic->closing || nic->object_count[kind] == MAX_OBJECTS))
        return NULL;
    struct handle *handle = take_spare(&pools[kind]);
    if (handle)
        memset(handle + 1, 0, size - sizeof(*handle));
    else
        handle = calloc(1, size);
    if (!handle || !nic)
        return handle;
    handle->nic = nic;
    LIST_INSERT_HEAD(&nic->objects[kind], handle, link);
    nic->object_count[kind]++;
    atomic_store(&handle->stamp, handle_epoch + kind);
    return handle;
}

void handle_open(struct handle *nic)
{
    nic->nic = (struct nic *)nic;
    pthread_mutex_lock(&nics_lock);
    LIST_INSERT_HEAD(&nics, nic, link);
    atomic_store(&nic->stamp, handle_epoch + KIND_NIC);
    pthread_mutex_unlock(&nics_lock);
}

bool handle_kill(struct handle *handle, enum kind kind)
{
    unsigned live = handle_epoch + kind;
    if (!atomic_compare_exchange_strong(&handle->stamp, &live, 0))
        return false;
    atomic_fetch_add(&handle->life, 1);
    if (kind == KIND_NIC) {
        pthread_mutex_lock(&nics_lock);
        LIST_REMOVE(handle, link);
        pthread_mutex_unlock(&nics_lock);
    }
    return true;
}

void handle_destroy(struct handle *handle, enum kind kind)
{
    if (kind != KIND_NIC) {
        handle_kill(handle, kind);
        LIST_REMOVE(handle, link);
        handle->nic->object_count[kind]--;
    }
    pthread_mutex_lock(&pools_lock);
    STAILQ_INSERT_TAIL(&pools[kind].spare, handle, spare);
    pools[kind].count++;
    pthread_mutex_unlock(&pools_lock);
}

void handle_each_nic(void (*visit)(struct nic *nic))
{
    pthread_mutex_lock(&nics_lock);
    for (struct handle *handle = LIST_FIRST(&nics); handle; handle = LIST_NEXT(handle, link))
        if (handle_is(handle, KIND_NIC))
            visit(handle->nic);
    pthread_mutex_unlock(&nics_lock);
}
