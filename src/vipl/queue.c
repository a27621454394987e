/* SPDX-License-Identifier: BSD-2-Clause */
/* Work queues: a descriptor is posted, issued to the engine, completed, published in its turn, and dequeued. */
#include "descriptor.h"

#include <errno.h>

static bool work_done(const struct work *work)
{
    return work->status & VIP_STATUS_DONE;
}

/* ---- Publishing and dequeuing ---- */

static void hold_data(struct nic *nic, struct work *work, const struct pieces *pieces)
{
    work->data = pieces->region;
    work->scattered = pieces->scattered;
    nic->scattered += work->scattered;
    if (work->data)
        work->data->posted++;
}

static void drop_data(struct nic *nic, struct work *work)
{
    nic->scattered -= work->scattered;
    if (work->data)
        work->data->posted--;
    work->data = NULL;
    work->scattered = false;
}

static void write_status(struct vi *vi, struct work *work, bool is_recv)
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

static inline VIP_RETURN dequeue(struct queue *queue, VIP_DESCRIPTOR **out)
{
    struct work *work = queue->head;
    *out = NULL;
    if (!work)
        return VIP_DESCRIPTOR_ERROR;
    if (work == queue->unpublished)
        return VIP_NOT_DONE;
    struct nic *nic = queue->vi->handle.nic;
    queue->head = work->next;
    queue->count--;
    work->next = nic->spare_work;
    nic->spare_work = work;
    *out = work->desc;
    return work->status & VIP_STATUS_ERROR_MASK ? VIP_DESCRIPTOR_ERROR : VIP_SUCCESS;
}

static void notify(struct queue *queue)
{
    while (!STAILQ_EMPTY(&queue->asked) && queue->head != queue->unpublished) {
        VIP_DESCRIPTOR *desc;
        dequeue(queue, &desc);
        notice_fire(queue->vi->handle.nic, &queue->asked, queue->vi, desc, queue->is_recv);
    }
}

static inline void publish(struct queue *queue)
{
    struct work *work = queue->unpublished;
    if (!work || !work_done(work))
        return;
    struct vi *vi = queue->vi;
    struct nic *nic = vi->handle.nic;
    do {
        write_status(vi, work, queue->is_recv);
        nic->receives -= queue->is_recv;
        if (queue->cq)
            cq_push(queue->cq, vi, queue->is_recv);
        work = work->next;
    } while (work && work_done(work));
    queue->unpublished = work;
    if (!STAILQ_EMPTY(&queue->asked))
        notify(queue);
    wake(nic, &queue->waiters);
}

/* ---- Issuing ---- */

static int submit(const struct vi *vi, struct work *work, const struct pieces *pieces, uint32_t flags)
{
    const VIP_CONTROL_SEGMENT *control = &work->desc->CS;
    const bool is_read = (work->status & VIP_STATUS_OP_MASK) == VIP_STATUS_OP_RDMA_READ;
    if ((control->Control & VIP_CONTROL_IMMEDIATE) && !is_read)
        flags |= VD_IMM;
    if (!work_is_rdma(work)) {
        const struct vd_send_args args = {.iov = pieces->iov,
                                          .iov_count = pieces->count,
                                          .flags = flags,
                                          .context = work,
                                          .imm = control->ImmediateData};
        return vd_sendmsg(vi->conn, &args);
    }
    const VIP_ADDRESS_SEGMENT *remote = &desc_segments(work->desc)->Remote;
    const struct vd_rma_args args = {.iov = pieces->iov,
                                     .iov_count = pieces->count,
                                     .flags = flags,
                                     .context = work,
                                     .remote_addr = (uintptr_t)remote->Data.Address,
                                     .imm = control->ImmediateData,
                                     .key = remote->Handle};
    return is_read ? vd_getmsg(vi->conn, &args) : vd_putmsg(vi->conn, &args);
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
static inline bool issue_send(struct vi *vi, struct work *work)
{
    struct pieces pieces;
    const uint32_t fault = work_check_send(vi, work, &pieces);
    if (fault)
        return fail_send(vi, work, fault);

    /* What is complete once it has left needs no completion from the engine, and so no progress call to fetch it. */
    const uint32_t fence = work->desc->CS.Control & VIP_CONTROL_QFENCE ? VD_FENCE : 0;
    if (pieces.len <= VD_INJECT_MAX && !fence && vi->attributes.ReliabilityLevel != VIP_SERVICE_RELIABLE_RECEPTION &&
        (work->status & VIP_STATUS_OP_MASK) != VIP_STATUS_OP_RDMA_READ && submit(vi, work, &pieces, VD_INJECT) == 0) {
        work->status |= VIP_STATUS_DONE;
        return true;
    }
    const int status = submit(vi, work, &pieces, fence);
    if (status != 0)
        return status == -ENOMEM && fail_send(vi, work, VIP_STATUS_TRANSPORT_ERROR);
    hold_data(vi->handle.nic, work, &pieces);
    vi->in_engine++;
    return true;
}

static inline bool issue_recv(struct vi *vi, struct work *work)
{
    struct nic *nic = vi->handle.nic;
    struct pieces pieces;
    /* A bad receive keeps its place, and fails the message that comes to it. */
    work->fault = (uint16_t)work_check_recv(vi, work, &pieces);
    const struct vd_recv_args args = {.iov = pieces.iov,
                                      .iov_count = work->fault ? 0 : pieces.count,
                                      .flags = work->fault ? VD_REFUSE : 0,
                                      .context = work,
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

static void flush(struct queue *queue)
{
    for (struct work *work = queue->unissued; work; work = work->next)
        if (!work_done(work))
            work->status |= VIP_STATUS_DONE | VIP_STATUS_DESC_FLUSHED_ERROR;
    queue->unissued = NULL;
    publish(queue);
}

static void advance_sends(struct vi *vi)
{
    struct queue *queue = &vi->send;
    publish(queue);
    while (queue->unissued && vi->state == VIP_STATE_CONNECTED && issue_send(vi, queue->unissued)) {
        queue->unissued = queue->unissued->next;
        publish(queue);
    }
}

static void advance_receives(struct vi *vi)
{
    struct queue *queue = &vi->recv;
    publish(queue);
    while (queue->unissued && vi->conn && issue_recv(vi, queue->unissued))
        queue->unissued = queue->unissued->next;
}

void queue_advance(struct queue *queue)
{
    struct vi *vi = queue->vi;
    if (queue->is_recv)
        advance_receives(vi);
    else
        advance_sends(vi);
    if (vi->state != VIP_STATE_CONNECTED)
        flush(&vi->send);
    if (vi->state == VIP_STATE_ERROR)
        flush(&vi->recv);
}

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
    return vi->attributes.ReliabilityLevel == VIP_SERVICE_RELIABLE_RECEPTION ? VIP_STATUS_REMOTE_DESC_ERROR : 0;
}

static uint32_t flush_errors(int status)
{
    const bool link_failed =
        status != -ECANCELED && status != -ESHUTDOWN && status != -ECONNRESET && status != -ECONNABORTED;
    return VIP_STATUS_DESC_FLUSHED_ERROR | (link_failed ? VIP_STATUS_TRANSPORT_ERROR : 0);
}

static void complete_in_error(struct vi *vi, struct work *work, const struct vd_completion *completion)
{
    const int status = completion->status;
    /* A refusal that ends the link also fails the receives that no message had matched. */
    const bool refused = is_refusal(status) && (completion->conn || !work->queue->is_recv);
    if (vi->state != VIP_STATE_CONNECT_PENDING)
        work->status |= VIP_STATUS_DONE | (refused ? refusal_errors(vi, work, status) : flush_errors(status));
    if (!refused || vi_reliable(vi))
        vi_break(vi);
}

void queue_complete(const struct vd_completion *completion)
{
    struct work *work = completion->context;
    struct queue *queue = work->queue;
    struct vi *vi = queue->vi;
    vi->in_engine--;
    if (work->recalls > 0) {
        work->recalls--;
        vi_advance(vi);
        return;
    }
    drop_data(vi->handle.nic, work);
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

    if (vi->state == VIP_STATE_CONNECTED)
        queue_advance(queue);
    else
        vi_advance(vi);
}

/* ---- Losing memory while posted ---- */

/* Lets go of what @work may no longer touch. Returns whether there was any. */
static bool work_recheck(struct vi *vi, struct work *work)
{
    bool lost = work->data && !region_admits(work->data, vi->ptag);
    if (work->home && !region_admits(work->home, vi->ptag)) {
        work->home->posted--;
        work->home = NULL;
        lost = true;
    }
    struct pieces pieces;
    lost = lost || (work->scattered && work_gather(vi, work, &pieces) != 0);
    if (lost)
        drop_data(vi->handle.nic, work);
    return lost;
}

/* Takes back the receives from @first on, to issue them again. Returns false if a message has begun to fill it. */
static bool recall(struct vi *vi, struct work *first)
{
    struct nic *nic = vi->handle.nic;
    for (struct work *work = first; work != vi->recv.unissued; work = work->next) {
        /* Messages take receives in order, so only the first can fail. */
        if (vd_cancel(nic->worker, work) != 0)
            return false;
        work->recalls++;
        drop_data(nic, work);
    }
    vi->recv.unissued = first;
    return true;
}

/* Returns the first work that the engine has and that has lost memory, or NULL. */
static struct work *queue_recheck(struct queue *queue)
{
    struct work *first = NULL;
    bool issued = true;
    for (struct work *work = queue->unpublished; work; work = work->next) {
        issued = issued && work != queue->unissued;
        if (work_recheck(queue->vi, work) && issued && !work_done(work) && !first)
            first = work;
    }
    return first;
}

void queues_recheck(struct vi *vi)
{
    const struct work *send = queue_recheck(&vi->send);
    struct work *recv = queue_recheck(&vi->recv);
    if (send || (recv && !(vi->conn && recall(vi, recv)))) {
        vi_break(vi);
        vi_abort(vi);
    }
    vi_advance(vi);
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

/* ---- The calls ---- */

static struct queue *queue_of(struct vi *vi, bool is_recv)
{
    return is_recv ? &vi->recv : &vi->send;
}

static void refuse_post(struct queue *queue, VIP_ERROR_CODE code, VIP_DESCRIPTOR *desc)
{
    struct vi *vi = queue->vi;
    vi_raise(vi, code, desc, queue->is_recv ? VIP_STATUS_OP_RECEIVE : VIP_STATUS_OP_SEND);
    if (vi_reliable(vi))
        vi_break(vi);
    vi_advance(vi);
}

static inline void enqueue(struct queue *queue, struct work *work)
{
    if (queue->head)
        queue->tail->next = work;
    else
        queue->head = work;
    queue->tail = work;
    queue->count++;
    if (!queue->unpublished)
        queue->unpublished = work;
    if (!queue->unissued)
        queue->unissued = work;
}

static inline VIP_RETURN post(struct vi *vi, bool is_recv, VIP_DESCRIPTOR *desc, VIP_MEM_HANDLE key)
{
    struct nic *nic = desc ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    struct queue *queue = queue_of(vi, is_recv);
    uint16_t segments;
    struct region *home = desc_locate(vi, desc, key, &segments);
    if (!home || queue->count == MAX_QUEUED || (is_recv && nic->receives == MAX_RECEIVES)) {
        refuse_post(queue, home ? VIP_ERROR_VI_OVERRUN : VIP_ERROR_POST_DESC, desc);
        return nic_leave(nic, VIP_SUCCESS);
    }
    struct work *work = nic->spare_work;
    if (work)
        nic->spare_work = work->next;
    else
        work = malloc(sizeof(*work));
    if (!work)
        return nic_leave(nic, VIP_ERROR_RESOURCE);

    const uint32_t op = is_recv ? VIP_STATUS_OP_RECEIVE : desc_send_op(desc);
    *work = (struct work){.queue = queue, .desc = desc, .home = home, .status = op, .segments = segments};
    __atomic_store_n(&desc->CS.Status, 0, __ATOMIC_RELAXED);
    home->posted++;
    nic->receives += is_recv;
    enqueue(queue, work);
    /* Behind a send that is waiting, this one would only wait too. */
    if (is_recv || queue->unissued == work)
        queue_advance(queue);
    return nic_leave(nic, VIP_SUCCESS);
}

VIP_RETURN VipPostSend(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR *DescriptorPtr, VIP_MEM_HANDLE MemoryHandle)
{
    return post(ViHandle, false, DescriptorPtr, MemoryHandle);
}

VIP_RETURN VipPostRecv(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR *DescriptorPtr, VIP_MEM_HANDLE MemoryHandle)
{
    return post(ViHandle, true, DescriptorPtr, MemoryHandle);
}

static inline VIP_RETURN poll_queue(struct nic *nic, struct queue *queue, VIP_DESCRIPTOR **out)
{
    if (queue->head && queue->head == queue->unpublished)
        nic_progress(nic);
    return dequeue(queue, out);
}

static inline VIP_RETURN done(struct vi *vi, bool is_recv, VIP_DESCRIPTOR **out)
{
    struct nic *nic = out ? nic_enter(vi, KIND_VI) : NULL;
    return nic ? nic_leave(nic, poll_queue(nic, queue_of(vi, is_recv), out)) : VIP_INVALID_PARAMETER;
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
    VIP_RETURN result = poll_queue(nic, queue, out);
    const uint64_t deadline = result == VIP_NOT_DONE ? deadline_after(timeout) : 0;
    while (result == VIP_NOT_DONE) {
        result = nic_wait(nic, &queue->waiters, deadline);
        if (result == VIP_SUCCESS)
            result = dequeue(queue, out);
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
    notify(queue);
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
