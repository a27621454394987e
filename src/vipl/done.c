/* SPDX-License-Identifier: BSD-2-Clause */
/* Completing a descriptor, and the calls that give it back to the program. */
#include "queue.h"

#include <errno.h>

/* ---- Completing ---- */

static bool is_refusal(int status)
{
    return status == -EMSGSIZE || status == -EFAULT || status == -ENOBUFS || status == -EACCES;
}

static uint32_t refusal_errors(const struct vi *vi, const struct work *work, int status)
{
    if (!work->queue->is_recv && !vi_reliable(vi))
        return 0; /* an unreliable send is complete once sent */
    if (status == -EACCES)
        return VIP_STATUS_RDMA_PROT_ERROR;
    if (work->queue->is_recv)
        return status == -EMSGSIZE ? VIP_STATUS_LENGTH_ERROR : work->fault;
    return vi->attributes.ReliabilityLevel == VIP_SERVICE_RELIABLE_RECEPTION ? VIP_STATUS_REMOTE_DESC_ERROR
                                                                             : VIP_STATUS_DESC_FLUSHED_ERROR;
}

static uint32_t flush_errors(int status)
{
    const bool link_failed =
        status != -ECANCELED && status != -ESHUTDOWN && status != -ECONNRESET && status != -ECONNABORTED;
    return VIP_STATUS_DESC_FLUSHED_ERROR | (link_failed ? VIP_STATUS_TRANSPORT_ERROR : 0);
}

static NOINLINE void complete_in_error(struct vi *vi, struct work *work, const struct vd_completion *completion)
{
    const int status = completion->status;
    /* A refusal that ends the link also fails the receives that no message had matched. */
    const bool refused = is_refusal(status) && (completion->conn || !work->queue->is_recv);
    if (vi->state != VIP_STATE_CONNECT_PENDING)
        work->status |= VIP_STATUS_DONE | (refused ? refusal_errors(vi, work, status) : flush_errors(status));
    if (!refused || vi_reliable(vi))
        vi_break(vi);
}

ALWAYS_INLINE void complete(struct nic *nic, struct queue *queue, struct work *work,
                            const struct vd_completion *completion)
{
    struct vi *vi = queue->vi;
    vi->in_engine--;
    if (work->recalls > 0) {
        work->recalls--;
        vi_advance(vi);
        return;
    }
    drop_data(nic, work);
    if (queue->is_recv) {
        work->len = (uint32_t)completion->len;
        work->imm = (uint32_t)completion->imm;
        work->status = (completion->flags & VD_BY_PUT ? VIP_STATUS_OP_REMOTE_RDMA_WRITE : VIP_STATUS_OP_RECEIVE) |
                       (completion->flags & VD_IMM ? VIP_STATUS_IMMEDIATE : 0);
    }
    if (completion->status == 0)
        work->status |= VIP_STATUS_DONE;
    else
        complete_in_error(vi, work, completion);

    if (vi->state == VIP_STATE_CONNECTED && !queue->unissued)
        publish(nic, queue);
    else
        vi_advance(vi);
}

void queue_complete(struct nic *nic, const struct vd_completion *completion)
{
    struct work *work = completion->context;
    complete(nic, work->queue, work, completion);
}

void queue_release(struct queue *queue)
{
    struct nic *nic = queue->vi->handle.nic;
    while (queue->head) {
        struct work *work = queue->head;
        queue->head = work->next;
        free(work);
    }
    waiters_dismiss(nic, &queue->waiters);
    notices_cancel(nic, &queue->asked, NULL);
    if (queue->cq)
        queue->cq->users--;
}

void queue_notify(struct nic *nic, struct queue *queue)
{
    while (!STAILQ_EMPTY(&queue->asked) && queue->head != queue->unpublished) {
        VIP_DESCRIPTOR *desc;
        dequeue(nic, queue, &desc);
        notice_fire(nic, &queue->asked, queue->vi, desc, queue->is_recv);
    }
}

/* ---- The calls ---- */

static struct queue *queue_of(struct vi *vi, bool is_recv)
{
    return is_recv ? &vi->recv : &vi->send;
}

/* Whether the oldest receive has got an ordinary message, which concerns nothing else and nobody but the caller. */
ALWAYS_INLINE bool is_usual_arrival(const struct vi *vi, const struct work *work,
                                    const struct vd_completion *completion)
{
    const struct queue *queue = &vi->recv;
    return !(completion->flags & (VD_BY_PUT | VD_IMM)) && work->recalls == 0 && work->home &&
           vi->state == VIP_STATE_CONNECTED && !queue->unissued && !queue->cq && STAILQ_EMPTY(&queue->asked) &&
           LIST_EMPTY(&queue->waiters) && !(work->next && work_done(work->next));
}

/* Completes, publishes and dequeues such a receive in one go, which saves 2 to 4 ns of latency. */
ALWAYS_INLINE VIP_DESCRIPTOR *take_arrival(struct nic *nic, struct vi *vi, struct work *work, size_t len)
{
    drop_data(nic, work);
    work->len = (uint32_t)len;
    work->status = VIP_STATUS_OP_RECEIVE | VIP_STATUS_DONE;
    write_status(vi, work, true);
    vi->in_engine--;
    nic->receives--;
    vi->recv.unpublished = work->next;
    remove_head(nic, &vi->recv, work);
    return work->desc;
}

ALWAYS_INLINE VIP_RETURN poll_queue(struct nic *nic, struct vi *vi, bool is_recv, VIP_DESCRIPTOR **out)
{
    struct queue *queue = queue_of(vi, is_recv);
    struct work *awaited = queue->head;
    if (awaited && awaited == queue->unpublished) {
        struct vd_completion batch[BATCH];
        const int count = vd_poll(nic->worker, batch, BATCH);
        const bool ours = count == 1 && batch->context == awaited && batch->status == 0 && batch->op < VD_OP_REQUEST;
        if (ours && is_recv && is_usual_arrival(vi, awaited, batch)) {
            *out = take_arrival(nic, vi, awaited, batch->len);
            return VIP_SUCCESS;
        }
        if (ours)
            complete(nic, queue, awaited, batch);
        else if (count > 0)
            nic_take_in(nic, batch, count);
    }
    return dequeue(nic, queue, out);
}

ALWAYS_INLINE VIP_RETURN done(struct vi *vi, bool is_recv, VIP_DESCRIPTOR **out)
{
    struct nic *nic = out ? nic_enter(vi, KIND_VI) : NULL;
    return nic ? nic_leave(nic, poll_queue(nic, vi, is_recv, out)) : VIP_INVALID_PARAMETER;
}

VIP_RETURN VipSendDone(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR **DescriptorPtr)
{
    return done(ViHandle, false, DescriptorPtr);
}

VIP_RETURN VipRecvDone(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR **DescriptorPtr)
{
    return done(ViHandle, true, DescriptorPtr);
}

static VIP_RETURN wait_done(struct vi *vi, bool is_recv, VIP_ULONG timeout, VIP_DESCRIPTOR **out)
{
    struct nic *nic = out ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    struct queue *queue = queue_of(vi, is_recv);
    if (queue->cq)
        return nic_leave(nic, VIP_ERROR_RESOURCE);
    VIP_RETURN result = poll_queue(nic, vi, is_recv, out);
    const uint64_t deadline = result == VIP_NOT_DONE ? deadline_after(timeout) : 0;
    while (result == VIP_NOT_DONE) {
        result = nic_wait(nic, &queue->waiters, deadline);
        if (result == VIP_SUCCESS)
            result = dequeue(nic, queue, out);
    }
    return nic_leave(nic, result);
}

VIP_RETURN VipSendWait(VIP_VI_HANDLE ViHandle, VIP_ULONG Timeout, VIP_DESCRIPTOR **DescriptorPtr)
{
    return wait_done(ViHandle, false, Timeout, DescriptorPtr);
}

VIP_RETURN VipRecvWait(VIP_VI_HANDLE ViHandle, VIP_ULONG Timeout, VIP_DESCRIPTOR **DescriptorPtr)
{
    return wait_done(ViHandle, true, Timeout, DescriptorPtr);
}

static VIP_RETURN ask_notice(struct vi *vi, bool is_recv, const struct notice *notice)
{
    struct nic *nic = notice->on_descriptor ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    struct queue *queue = queue_of(vi, is_recv);
    if (queue->cq || !queue->head)
        return nic_leave(nic, queue->cq ? VIP_ERROR_RESOURCE : VIP_DESCRIPTOR_ERROR);
    const VIP_RETURN result = notice_ask(nic, &queue->asked, notice);
    queue_notify(nic, queue);
    return nic_leave(nic, result);
}

VIP_RETURN VipSendNotify(VIP_VI_HANDLE ViHandle, VIP_PVOID Context,
                         void (*Handler)(VIP_PVOID Context, VIP_NIC_HANDLE NicHandle, VIP_VI_HANDLE ViHandle,
                                         VIP_DESCRIPTOR *DescriptorPtr))
{
    return ask_notice(ViHandle, false, &(struct notice){.context = Context, .on_descriptor = Handler});
}

VIP_RETURN VipRecvNotify(VIP_VI_HANDLE ViHandle, VIP_PVOID Context,
                         void (*Handler)(VIP_PVOID Context, VIP_NIC_HANDLE NicHandle, VIP_VI_HANDLE ViHandle,
                                         VIP_DESCRIPTOR *DescriptorPtr))
{
    return ask_notice(ViHandle, true, &(struct notice){.context = Context, .on_descriptor = Handler});
}
