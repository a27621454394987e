/* SPDX-License-Identifier: BSD-2-Clause */
/* Posting a descriptor, and issuing it to the engine. */
#include "queue.h"

#include <errno.h>

/* ---- Issuing ---- */

ALWAYS_INLINE int submit(const struct vi *vi, const struct work *work, const struct pieces *pieces, uint32_t flags,
                         void *context)
{
    const VIP_CONTROL_SEGMENT *control = &work->desc->CS;
    const bool is_read = (work->status & VIP_STATUS_OP_MASK) == VIP_STATUS_OP_RDMA_READ;
    if ((control->Control & VIP_CONTROL_IMMEDIATE) && !is_read)
        flags |= VD_IMM;
    if (!work_is_rdma(work)) {
        const struct vd_send_args args = {.iov = pieces->iov,
                                          .iov_count = pieces->count,
                                          .flags = flags,
                                          .context = context,
                                          .imm = control->ImmediateData};
        return vd_sendmsg(vi->conn, &args);
    }
    const VIP_ADDRESS_SEGMENT *remote = &desc_segments(work->desc)->Remote;
    const struct vd_rma_args args = {.iov = pieces->iov,
                                     .iov_count = pieces->count,
                                     .flags = flags,
                                     .context = context,
                                     .remote_addr = (uintptr_t)remote->Data.Address,
                                     .imm = control->ImmediateData,
                                     .key = remote->Handle};
    return is_read ? vd_getmsg(vi->conn, &args) : vd_putmsg(vi->conn, &args);
}

ALWAYS_INLINE bool may_inject(const struct vi *vi, uint32_t len)
{
    return len <= VD_INJECT_MAX && len <= vi->attributes.MaxTransferSize &&
           vi->attributes.ReliabilityLevel != VIP_SERVICE_RELIABLE_RECEPTION;
}

/* What is complete once it has left needs no completion from the engine, and so no progress call to fetch one. */
ALWAYS_INLINE bool send_at_once(const struct vi *vi, const struct work *work)
{
    const VIP_CONTROL_SEGMENT *control = &work->desc->CS;
    if (vi->state != VIP_STATE_CONNECTED || vi->send.unissued || !may_inject(vi, control->Length) ||
        (control->Control & (VIP_CONTROL_QFENCE | VIP_CONTROL_OP_RDMAREAD)))
        return false;
    struct iovec iov[MAX_SEGMENTS];
    struct pieces pieces = {.iov = iov};
    return work_check_send(vi, work, &pieces) == 0 && submit(vi, work, &pieces, VD_INJECT, NULL) == 0;
}

/* Gives @work an error of our own finding. Returns false if it must wait for its turn. */
static bool fail_send(struct vi *vi, struct work *work, uint32_t fault)
{
    /* On a reliable VI what was posted before it finishes first, and nothing after it starts. */
    if (vi_reliable(vi) && work != vi->send.unpublished)
        return false;
    work->status |= VIP_STATUS_DONE | fault;
    if (vi_reliable(vi))
        vi_break(vi);
    return true;
}

/* Returns false if @work must wait, for VD_OP_READY or for the news that the connection has ended. */
static bool issue_send(struct vi *vi, struct work *work)
{
    struct iovec iov[MAX_SEGMENTS];
    struct pieces pieces = {.iov = iov};
    const uint32_t fault = work_check_send(vi, work, &pieces);
    if (fault)
        return fail_send(vi, work, fault);
    const int status = submit(vi, work, &pieces, work->desc->CS.Control & VIP_CONTROL_QFENCE ? VD_FENCE : 0, work);
    if (status != 0)
        return status == -ENOMEM && fail_send(vi, work, VIP_STATUS_TRANSPORT_ERROR);
    hold_data(vi->handle.nic, work, &pieces);
    vi->in_engine++;
    return true;
}

/* @context is where @work will be. */
ALWAYS_INLINE bool issue_recv(struct nic *nic, struct vi *vi, struct work *work, struct work *context)
{
    struct iovec iov[MAX_SEGMENTS];
    struct pieces pieces = {.iov = iov};
    /* A bad receive keeps its place, and fails the message that comes to it. */
    work->fault = (uint16_t)work_check_recv(vi, work, &pieces);
    const struct vd_recv_args args = {.iov = pieces.iov,
                                      .iov_count = work->fault ? 0 : pieces.count,
                                      .flags = work->fault ? VD_REFUSE : 0,
                                      .context = context,
                                      .source = vi->source};
    const int status = vd_recvmsg(nic->worker, &args);
    if (status != 0) {
        if (status == -ENOMEM)
            vi_break(vi);
        return false;
    }
    if (!work->fault)
        hold_data(nic, work, &pieces);
    vi->in_engine++;
    return true;
}

static void flush(struct nic *nic, struct queue *queue)
{
    for (struct work *work = queue->unissued; work; work = work->next)
        if (!work_done(work))
            work->status |= VIP_STATUS_DONE | VIP_STATUS_DESC_FLUSHED_ERROR;
    queue->unissued = NULL;
    publish(nic, queue);
}

static void issue_sends(struct nic *nic, struct vi *vi)
{
    struct queue *queue = &vi->send;
    while (queue->unissued && vi->state == VIP_STATE_CONNECTED && issue_send(vi, queue->unissued)) {
        queue->unissued = queue->unissued->next;
        publish(nic, queue);
    }
}

static void issue_receives(struct nic *nic, struct vi *vi)
{
    struct queue *queue = &vi->recv;
    while (queue->unissued && vi->conn && issue_recv(nic, vi, queue->unissued, queue->unissued))
        queue->unissued = queue->unissued->next;
}

void queues_advance(struct vi *vi)
{
    struct nic *nic = vi->handle.nic;
    publish(nic, &vi->send);
    publish(nic, &vi->recv);
    issue_sends(nic, vi);
    issue_receives(nic, vi);
    if (vi->state != VIP_STATE_CONNECTED)
        flush(nic, &vi->send);
    if (vi->state == VIP_STATE_ERROR)
        flush(nic, &vi->recv);
}

/* ---- The calls ---- */

static NOINLINE void refuse_post(struct queue *queue, VIP_ERROR_CODE code, VIP_DESCRIPTOR *desc)
{
    struct vi *vi = queue->vi;
    vi_raise(vi, code, desc, queue->is_recv ? VIP_STATUS_OP_RECEIVE : VIP_STATUS_OP_SEND);
    if (vi_reliable(vi))
        vi_break(vi);
    vi_advance(vi);
}

/* Moves @draft into the spare work that the caller has made sure of, at the end of @queue. */
ALWAYS_INLINE struct work *enqueue(struct nic *nic, struct queue *queue, struct work draft)
{
    struct work *work = nic->spare_work;
    nic->spare_work = work->next;
    *work = draft;
    __atomic_store_n(&draft.desc->CS.Status, 0, __ATOMIC_RELAXED);
    draft.home->posted++;
    if (queue->head)
        queue->tail->next = work;
    else
        queue->head = work;
    queue->tail = work;
    queue->count++;
    if (!queue->unpublished)
        queue->unpublished = work;
    return work;
}

/* The message has left, and the books are kept while it travels. */
ALWAYS_INLINE void enqueue_sent(struct nic *nic, struct vi *vi, struct work draft)
{
    draft.status |= VIP_STATUS_DONE;
    enqueue(nic, &vi->send, draft);
    publish(nic, &vi->send);
}

static void post_send(struct nic *nic, struct vi *vi, const struct work *draft)
{
    if (send_at_once(vi, draft)) {
        enqueue_sent(nic, vi, *draft);
        return;
    }
    struct work *work = enqueue(nic, &vi->send, *draft);
    if (!vi->send.unissued) { /* or else it waits with those before it */
        vi->send.unissued = work;
        queues_advance(vi);
    }
    nic_progress(nic); /* or the worker's thread takes a program that is busy posting for one that is away */
}

static void post_recv(struct nic *nic, struct vi *vi, struct work *draft)
{
    const bool issued = !vi->recv.unissued && vi->conn && issue_recv(nic, vi, draft, nic->spare_work);
    struct work *work = enqueue(nic, &vi->recv, *draft);
    nic->receives++;
    if (!issued && !vi->recv.unissued) {
        vi->recv.unissued = work;
        queues_advance(vi);
    }
}

static NOINLINE VIP_RETURN post_any(struct nic *nic, struct queue *queue, VIP_DESCRIPTOR *desc, VIP_MEM_HANDLE key)
{
    struct vi *vi = queue->vi;
    struct work draft = {.queue = queue, .desc = desc};
    draft.home = desc_locate(vi, desc, key, &draft.segments);
    if (!draft.home || queue->count == MAX_QUEUED || (queue->is_recv && nic->receives == MAX_RECEIVES)) {
        refuse_post(queue, draft.home ? VIP_ERROR_VI_OVERRUN : VIP_ERROR_POST_DESC, desc);
        return VIP_SUCCESS;
    }
    if (!nic->spare_work)
        nic->spare_work = calloc(1, sizeof(struct work));
    if (!nic->spare_work)
        return VIP_ERROR_RESOURCE;
    draft.status = queue->is_recv ? VIP_STATUS_OP_RECEIVE : desc_send_op(desc);
    if (queue->is_recv)
        post_recv(nic, vi, &draft);
    else
        post_send(nic, vi, &draft);
    return VIP_SUCCESS;
}

/* The usual descriptor, when nothing is ahead of it, goes to the engine by a shorter way. */
ALWAYS_INLINE bool is_usual(const struct nic *nic, const struct vi *vi, const struct queue *queue,
                            const VIP_DESCRIPTOR *desc, VIP_MEM_HANDLE key, struct work *draft)
{
    return vi->state == VIP_STATE_CONNECTED && !queue->unissued && queue->count < MAX_QUEUED && nic->spare_work &&
           desc_is_simple(nic, vi, desc, key, &draft->home, &draft->data);
}

VIP_RETURN VipPostSend(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR *DescriptorPtr, VIP_MEM_HANDLE MemoryHandle)
{
    struct vi *vi = ViHandle;
    struct nic *nic = DescriptorPtr ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    const VIP_DATA_SEGMENT *data = &DescriptorPtr->DS[0].Local;
    struct work draft = {.queue = &vi->send, .desc = DescriptorPtr, .status = VIP_STATUS_OP_SEND, .segments = 1};
    if (!is_usual(nic, vi, &vi->send, DescriptorPtr, MemoryHandle, &draft) ||
        data->Length != DescriptorPtr->CS.Length || !may_inject(vi, data->Length) ||
        vd_inject(vi->conn, data->Data.Address, data->Length) != 0)
        return nic_leave(nic, post_any(nic, &vi->send, DescriptorPtr, MemoryHandle));
    draft.data = NULL;
    enqueue_sent(nic, vi, draft);
    return nic_leave(nic, VIP_SUCCESS);
}

VIP_RETURN VipPostRecv(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR *DescriptorPtr, VIP_MEM_HANDLE MemoryHandle)
{
    struct vi *vi = ViHandle;
    struct nic *nic = DescriptorPtr ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    const VIP_DATA_SEGMENT *data = &DescriptorPtr->DS[0].Local;
    struct work draft = {.queue = &vi->recv, .desc = DescriptorPtr, .status = VIP_STATUS_OP_RECEIVE, .segments = 1};
    if (!is_usual(nic, vi, &vi->recv, DescriptorPtr, MemoryHandle, &draft) || nic->receives == MAX_RECEIVES ||
        vd_recv(vi->conn, data->Data.Address, data->Length, nic->spare_work) != 0)
        return nic_leave(nic, post_any(nic, &vi->recv, DescriptorPtr, MemoryHandle));
    enqueue(nic, &vi->recv, draft);
    draft.data->posted++;
    vi->in_engine++;
    nic->receives++;
    return nic_leave(nic, VIP_SUCCESS);
}
