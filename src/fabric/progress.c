/* SPDX-License-Identifier: BSD-2-Clause */
/* Takes completions from an endpoint's worker and sends each where it belongs. */
#include "endpoint.h"

unsigned vf_ep_waitables(const struct vf_ep *ep, struct vf_waitable *out[VF_WAITABLES])
{
    unsigned count = 0;
    if (ep->tx.cq)
        out[count++] = &ep->tx.cq->waitable;
    if (ep->rx.cq)
        out[count++] = &ep->rx.cq->waitable;
    for (int kind = 0; kind < VF_COUNTED_KINDS; kind++)
        if (ep->cntrs[kind])
            out[count++] = &ep->cntrs[kind]->waitable;
    return count;
}

static void on_sent(struct vf_ep *ep, const struct vd_completion *done)
{
    const struct vf_entry entry = {.tagged = {.op_context = done->context, .flags = vf_kind_of(done) | FI_SEND},
                                   .source = FI_ADDR_NOTAVAIL,
                                   .status = done->status};
    vf_cntr_count(ep->cntrs[VF_SENDS], done->status);
    vf_cq_push(ep->tx.cq, &entry);
}

static void on_received(struct vf_ep *ep, struct vf_op *op, const struct vd_completion *done)
{
    const uint64_t flags = op ? op->request.flags : FI_COMPLETION;
    const bool released = !(done->flags & VD_MORE);
    struct vf_entry entry = {.tagged = vf_received(done, op ? op->request.context : done->context),
                             .source = vf_peer_source_addr(ep, done->conn),
                             .overflow = done->status == -EMSGSIZE ? done->sent_len - done->len : 0,
                             .status = done->status};
    if (op && released)
        vf_op_free(&ep->ops, op);
    if (flags & VF_UNCOUNTED)
        return;
    if (released)
        entry.tagged.flags |= flags & FI_MULTI_RECV;
    vf_cntr_count(ep->cntrs[VF_RECVS], done->status);
    if (done->status != 0 || flags & FI_COMPLETION || entry.tagged.flags & FI_MULTI_RECV)
        vf_cq_push(ep->rx.cq, &entry);
}

static void on_written(struct vf_ep *ep, const struct vd_completion *done)
{
    const struct vf_entry entry = {.tagged = {.flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
                                              .len = done->len,
                                              .buf = done->buf,
                                              .data = done->imm},
                                   .source = vf_peer_source_addr(ep, done->conn)};
    vf_cq_push(ep->rx.cq, &entry);
}

void vf_ep_dispatch(struct vf_ep *ep, const struct vd_completion *done)
{
    struct vf_op *op = vf_op_of(ep, done->context);
    switch (done->op) {
    case VD_OP_SEND:
    case VD_OP_PUT:
    case VD_OP_GET:
    case VD_OP_ATOMIC:
        if (op)
            vf_peer_transmitted(ep, op, done);
        else
            on_sent(ep, done);
        break;
    case VD_OP_RECV:
        on_received(ep, op, done);
        break;
    case VD_OP_PUT_ARRIVED:
        on_written(ep, done);
        break;
    case VD_OP_REQUEST:
    case VD_OP_CONNECT:
    case VD_OP_DISCONNECT:
    case VD_OP_CLOSE:
    case VD_OP_READY:
        vf_link_event(ep, done);
        break;
    default:
        break;
    }
}

static void dispatch_batch(struct vf_ep *ep)
{
    struct vd_completion batch[VF_BATCH];
    const int count = vf_ep_poll(ep, batch, VF_BATCH);
    for (int i = 0; i < count; i++)
        vf_ep_dispatch(ep, &batch[i]);
}

void vf_ep_progress(struct vf_ep *ep)
{
    dispatch_batch(ep);
    vf_ep_polled(ep);
}

ssize_t vf_ep_try_later(struct vf_ep *ep)
{
    if (ep->refused)
        vf_ep_progress(ep);
    ep->refused = true;
    return -FI_EAGAIN;
}

void vf_ep_rearm(struct vf_ep *ep)
{
    struct vf_waitable *bound[VF_WAITABLES];
    const unsigned count = vf_ep_waitables(ep, bound);
    for (unsigned i = 0; i < count; i++) {
        /* A sleeper whose bell has rung will arm the worker itself; so will one that is woken to do the work. */
        if (!vf_waitable_has_sleeper(bound[i]) || bound[i]->rung)
            continue;
        if (vd_worker_arm(ep->worker) == 0)
            return;
        vf_waitable_ring(bound[i]);
    }
}
