/* SPDX-License-Identifier: BSD-2-Clause */
/* Completion queues: rings that name the work queue of each completed descriptor, and grow instead of overflowing. */
#include "vi.h"

#define MIN_CAPACITY 16

static struct cq_entry *entry_at(const struct cq *cq, unsigned index)
{
    return &cq->ring[(cq->first + index) & (cq->capacity - 1)];
}

static bool cq_reserve(struct cq *cq, VIP_ULONG entries)
{
    if (entries > MAX_CQ_ENTRIES)
        return false;
    unsigned capacity = MIN_CAPACITY;
    while (capacity < entries)
        capacity *= 2;
    if (capacity <= cq->capacity)
        return true;
    struct cq_entry *ring = malloc(capacity * sizeof(*ring));
    if (!ring)
        return false;
    for (unsigned i = 0; i < cq->count; i++)
        ring[i] = *entry_at(cq, i);
    free(cq->ring);
    cq->ring = ring;
    cq->capacity = capacity;
    cq->first = 0;
    return true;
}

static unsigned life_of(const struct vi *vi)
{
    return atomic_load_explicit(&vi->handle.life, memory_order_relaxed);
}

/* Takes the oldest entry whose VI still exists. */
static bool cq_pop(struct cq *cq, VIP_VI_HANDLE *vi, VIP_BOOLEAN *is_recv)
{
    while (cq->count > 0) {
        const struct cq_entry entry = *entry_at(cq, 0);
        cq->first++;
        cq->count--;
        if (entry.life == life_of(entry.vi)) {
            *vi = entry.vi;
            *is_recv = entry.is_recv;
            return true;
        }
    }
    return false;
}

static void cq_notify(struct cq *cq)
{
    VIP_VI_HANDLE vi;
    VIP_BOOLEAN is_recv;
    while (!STAILQ_EMPTY(&cq->asked) && cq_pop(cq, &vi, &is_recv))
        notice_fire(cq->handle.nic, &cq->asked, vi, NULL, is_recv);
}

void cq_push(struct cq *cq, struct vi *vi, bool is_recv)
{
    struct nic *nic = cq->handle.nic;
    if (cq->count == cq->capacity && !cq_reserve(cq, cq->count + 1)) {
        if (!cq->overflowed)
            nic_raise(nic, (VIP_ERROR_DESCRIPTOR){.ViHandle = vi,
                                                  .CQHandle = cq,
                                                  .ResourceCode = VIP_RESOURCE_CQ,
                                                  .ErrorCode = VIP_ERROR_CATASTROPHIC});
        cq->overflowed = true;
        return;
    }
    cq->overflowed = false;
    *entry_at(cq, cq->count++) = (struct cq_entry){.vi = vi, .life = life_of(vi), .is_recv = is_recv};
    cq_notify(cq);
    wake(nic, &cq->waiters);
}

void cq_release(struct cq *cq)
{
    waiters_dismiss(cq->handle.nic, &cq->waiters);
    notices_cancel(cq->handle.nic, &cq->asked, cq);
    free(cq->ring);
    handle_destroy(&cq->handle, KIND_CQ);
}

VIP_RETURN VipCreateCQ(VIP_NIC_HANDLE NicHandle, VIP_ULONG EntryCount, VIP_CQ_HANDLE *CQHandle)
{
    struct nic *nic = CQHandle ? nic_enter(NicHandle, KIND_NIC) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    struct cq *cq = handle_create(nic, KIND_CQ, sizeof(*cq));
    if (!cq)
        return nic_leave(nic, VIP_ERROR_RESOURCE);
    STAILQ_INIT(&cq->asked);
    if (!cq_reserve(cq, EntryCount)) {
        cq_release(cq);
        return nic_leave(nic, VIP_ERROR_RESOURCE);
    }
    *CQHandle = cq;
    return nic_leave(nic, VIP_SUCCESS);
}

VIP_RETURN VipResizeCQ(VIP_CQ_HANDLE CQHandle, VIP_ULONG EntryCount)
{
    struct nic *nic = nic_enter(CQHandle, KIND_CQ);
    if (!nic)
        return VIP_INVALID_PARAMETER;
    return nic_leave(nic, cq_reserve(CQHandle, EntryCount) ? VIP_SUCCESS : VIP_ERROR_RESOURCE);
}

VIP_RETURN VipDestroyCQ(VIP_CQ_HANDLE CQHandle)
{
    struct cq *cq = CQHandle;
    struct nic *nic = nic_enter(cq, KIND_CQ);
    if (!nic)
        return VIP_INVALID_PARAMETER;
    if (cq->users > 0)
        return nic_leave(nic, VIP_ERROR_RESOURCE);
    cq_release(cq);
    return nic_leave(nic, VIP_SUCCESS);
}

static bool cq_poll(struct cq *cq, VIP_VI_HANDLE *vi, VIP_BOOLEAN *is_recv)
{
    if (cq_pop(cq, vi, is_recv))
        return true;
    nic_progress(cq->handle.nic);
    return cq_pop(cq, vi, is_recv);
}

VIP_RETURN VipCQDone(VIP_CQ_HANDLE CQHandle, VIP_VI_HANDLE *ViHandle, VIP_BOOLEAN *RecvQueue)
{
    struct nic *nic = ViHandle && RecvQueue ? nic_enter(CQHandle, KIND_CQ) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    return nic_leave(nic, cq_poll(CQHandle, ViHandle, RecvQueue) ? VIP_SUCCESS : VIP_NOT_DONE);
}

VIP_RETURN VipCQWait(VIP_CQ_HANDLE CQHandle, VIP_ULONG Timeout, VIP_VI_HANDLE *ViHandle, VIP_BOOLEAN *RecvQueue)
{
    struct cq *cq = CQHandle;
    struct nic *nic = ViHandle && RecvQueue ? nic_enter(cq, KIND_CQ) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    if (cq_poll(cq, ViHandle, RecvQueue))
        return nic_leave(nic, VIP_SUCCESS);
    const uint64_t deadline = deadline_after(Timeout);
    VIP_RETURN result;
    do
        result = nic_wait(nic, &cq->waiters, deadline);
    while (result == VIP_SUCCESS && !cq_pop(cq, ViHandle, RecvQueue));
    return nic_leave(nic, result);
}

VIP_RETURN VipCQNotify(VIP_CQ_HANDLE CQHandle, VIP_PVOID Context,
                       void (*Handler)(VIP_PVOID Context, VIP_NIC_HANDLE NicHandle, VIP_VI_HANDLE ViHandle,
                                       VIP_BOOLEAN RecvQueue))
{
    struct cq *cq = CQHandle;
    struct nic *nic = Handler ? nic_enter(cq, KIND_CQ) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    const struct notice notice = {.kind = NOTICE_CQ, .context = Context, .on_entry = Handler, .about.CQHandle = cq};
    const VIP_RETURN result = notice_ask(nic, &cq->asked, &notice);
    cq_notify(cq);
    return nic_leave(nic, result);
}
