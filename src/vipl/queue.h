/* SPDX-License-Identifier: BSD-2-Clause */
/* Publishing a completed descriptor in its turn, and dequeuing it. Inline: every message has both. */
#ifndef VIPL_QUEUE_H
#define VIPL_QUEUE_H

#include "descriptor.h"

/* Hands published descriptors to the handlers that have asked for them. */
void queue_notify(struct nic *nic, struct queue *queue);

ALWAYS_INLINE void write_status(struct vi *vi, struct work *work, bool is_recv)
{
    if (!work->home) {
        work->status |= VIP_STATUS_PROTECTION_ERROR;
        vi_raise(vi, VIP_ERROR_COMP_PROT, work->desc, work->status & VIP_STATUS_OP_MASK);
        return;
    }
    work->home->posted--;
    VIP_CONTROL_SEGMENT *control = &work->desc->CS;
    if (is_recv)
        control->Length = work->len;
    if (work->status & VIP_STATUS_IMMEDIATE)
        control->ImmediateData = work->imm;
    __atomic_store_n(&control->Status, work->status, __ATOMIC_RELEASE); /* programs spin on it */
}

ALWAYS_INLINE void remove_head(struct nic *nic, struct queue *queue, struct work *work)
{
    queue->head = work->next;
    queue->count--;
    work->next = nic->spare_work;
    nic->spare_work = work;
}

ALWAYS_INLINE VIP_RETURN dequeue(struct nic *nic, struct queue *queue, VIP_DESCRIPTOR **out)
{
    struct work *work = queue->head;
    *out = NULL;
    if (!work)
        return VIP_DESCRIPTOR_ERROR;
    if (work == queue->unpublished)
        return VIP_NOT_DONE;
    remove_head(nic, queue, work);
    *out = work->desc;
    return work->status & VIP_STATUS_ERROR_MASK ? VIP_DESCRIPTOR_ERROR : VIP_SUCCESS;
}

ALWAYS_INLINE void publish(struct nic *nic, struct queue *queue)
{
    struct work *work = queue->unpublished;
    if (!work || !work_done(work))
        return;
    struct vi *vi = queue->vi;
    do {
        write_status(vi, work, queue->is_recv);
        nic->receives -= queue->is_recv;
        if (queue->cq)
            cq_push(queue->cq, vi, queue->is_recv);
        work = work->next;
    } while (work && work_done(work));
    queue->unpublished = work;
    if (!STAILQ_EMPTY(&queue->asked))
        queue_notify(nic, queue);
    wake(nic, &queue->waiters);
}

#endif
