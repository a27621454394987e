/* SPDX-License-Identifier: BSD-2-Clause */
/* Sending a message: in place if it is small, from the user's memory if it is not, and by rendezvous if it is large. */
#include "vi/outgoing.h"

#include <errno.h>

#define SEND_FLAGS (VD_TAGGED | VD_IMM | VD_DELIVERED | VD_FENCE | VD_INJECT)
#define HEADER_FLAGS (VD_TAGGED | VD_IMM)

static enum vd_eager_layout layout_of(const struct vd_outgoing *op)
{
    if (op->request.flags & VD_DELIVERED)
        return VD_LAYOUT_REPORTED;
    return op->conn->reliability == VD_UNRELIABLE ? VD_LAYOUT_BARE : VD_LAYOUT_SEQUENCED;
}

static size_t eager_packet_len(const struct vd_outgoing *op)
{
    return vd_eager_size(layout_of(op), op->request.flags) + op->data.left;
}

/* Past the receiver's budget a message goes as a header alone, so that it does not block a later match. */
static bool fits_eager(const struct vd_outgoing *op)
{
    return op->data.left <= op->conn->tx.max_eager && vd_credit_cost(op->data.left) <= op->conn->tx.bytes;
}

bool vd_send_can_start(struct vd_outgoing *op)
{
    struct vd_link *link = op->conn->link;
    if (op->conn->tx.messages == 0)
        return false;
    if (!fits_eager(op))
        return !(op->request.flags & VD_INJECT);
    return eager_packet_len(op) > link->max_reserve || vd_link_reserve(link, eager_packet_len(op));
}

static void send_eagerly(struct vd_outgoing *op)
{
    struct vd_conn *conn = op->conn;
    const struct vd_request *request = &op->request;
    const size_t len = eager_packet_len(op);
    if (request->flags & VD_DELIVERED) {
        op->awaits = VD_AWAIT_RESULT;
        if (!vd_outgoing_name(op))
            return;
    }
    const struct vd_eager header = {
        layout_of(op), request->flags & HEADER_FLAGS, op->data.left, conn->tx.sequence++, op->id, request->tag,
        request->imm};
    conn->tx.bytes -= vd_credit_cost(header.len);
    vd_spend_slot(conn);
    VD_TRACE_PACKET(conn->link, "send", header.flags & VD_IMM ? VD_PKT_EAGER_IMM : VD_PKT_EAGER, len);
    uint8_t *room = len <= conn->link->max_reserve ? vd_link_reserve(conn->link, len) : NULL;
    if (room) {
        vd_cursor_read(&op->data, vd_eager_encode(room, &header), header.len);
        vd_link_commit(conn->link, len, request->flags & VD_INJECT);
        vd_outgoing_got(op, 0);
        return;
    }
    op->link_op.key = 0;
    op->link_op.data = op->data;
    op->link_op.head_len = vd_eager_encode(op->link_op.head, &header) - op->link_op.head;
    vd_outgoing_post_link_op(op, VD_LINK_SEND, NULL);
}

static void ask_first(struct vd_outgoing *op, const struct vd_segment *offer)
{
    const struct vd_request *request = &op->request;
    op->rendezvous = true;
    op->conn->tx.rendezvous_count++;
    op->awaits = VD_AWAIT_OK | (request->flags & VD_DELIVERED ? VD_AWAIT_RESULT : 0);
    if (!vd_outgoing_name(op))
        return;
    vd_control_send(op->conn,
                    &(struct vd_packet){
                        .type = VD_PKT_3WAY_REQ,
                        .flags = (request->flags & (HEADER_FLAGS | VD_DELIVERED)) | (op->offered ? VD_WIRE_OFFERED : 0),
                        .id = op->id,
                        .segment = op->offered ? *offer : (struct vd_segment){.len = op->data.left},
                        .first = request->tag,
                        .second = request->imm,
                    });
}

void vd_send_start(struct vd_outgoing *op)
{
    struct vd_link *link = op->conn->link;
    struct vd_segment offer;
    op->conn->tx.messages--;
    op->offered = link->direct && op->data.left > VD_INJECT_MAX && op->data.run == op->data.left &&
                  link->direct->offer(link, op->data.at, op->data.left, &offer);
    if (op->offered || !fits_eager(op))
        ask_first(op, &offer);
    else
        send_eagerly(op);
}

/* A small message when nothing waits: no object is made for it, and it is complete when this returns true. */
VD_INLINE bool send_at_once(struct vd_conn *conn, const void *buf, size_t len, unsigned flags, uint64_t tag,
                            uint64_t imm, void *context)
{
    struct vd_conn_tx *tx = &conn->tx;
    struct vd_queue *queue = &conn->worker->queue;
    struct vd_link *link = conn->link;
    if (VD_UNLIKELY(len >= tx->fast_len || tx->messages == 0 || (!buf && len > 0)))
        return false;
    if (VD_UNLIKELY(flags & VD_INJECT ? len > VD_INJECT_MAX : !vd_queue_has_slot(queue)))
        return false;
    if (len > VD_TINY_MAX && len > tx->bytes)
        return false;
    const size_t packet_len = vd_eager_size(VD_LAYOUT_SEQUENCED, flags) + len;
    uint8_t *room = vd_link_reserve(link, packet_len);
    if (VD_UNLIKELY(!room))
        return false;

    tx->messages--;
    if (len > VD_TINY_MAX)
        tx->bytes -= len;
    if (!(flags & VD_INJECT))
        *queue->next++ = (struct vd_completion){
            .context = context, .conn = conn, .len = len, .op = VD_OP_SEND, .flags = flags & VD_TAGGED};
    const struct vd_eager header = {VD_LAYOUT_SEQUENCED, flags & HEADER_FLAGS, len, tx->sequence++, 0, tag, imm};
    vd_copy(vd_eager_encode(room, &header), buf, len);
    vd_link_commit(link, packet_len, flags & VD_INJECT);
    return true;
}

static VD_NOINLINE int send_slowly(struct vd_conn *conn, const struct vd_send_args *args)
{
    if (args->flags & ~SEND_FLAGS)
        return -EINVAL;
    struct vd_request request = {.op = VD_OP_SEND,
                                 .flags = args->flags,
                                 .context = args->context,
                                 .iov = args->iov,
                                 .iov_count = args->iov_count,
                                 .tag = args->flags & VD_TAGGED ? args->tag : 0,
                                 .imm = args->flags & VD_IMM ? args->imm : 0};
    return vd_post(conn, &request);
}

VD_INLINE int send_message(struct vd_conn *conn, const struct vd_send_args *args)
{
    if (VD_LIKELY(args->iov_count == 1 && args->iov && !(args->flags & ~(HEADER_FLAGS | VD_INJECT)) &&
                  send_at_once(conn, args->iov->iov_base, args->iov->iov_len, args->flags, args->tag, args->imm,
                               args->context)))
        return 0;
    return send_slowly(conn, args);
}

static VD_NOINLINE int send_guarded(struct vd_conn *conn, const struct vd_send_args *args)
{
    vd_worker_enter(conn->worker);
    const int status = send_message(conn, args);
    vd_worker_leave(conn->worker);
    return status;
}

int vd_sendmsg(struct vd_conn *conn, const struct vd_send_args *args)
{
    return VD_UNLIKELY(conn->worker->guarded) ? send_guarded(conn, args) : send_message(conn, args);
}

static VD_NOINLINE int send_flat(struct vd_conn *conn, const void *buf, size_t len, uint64_t tag, void *context,
                                 unsigned flags)
{
    const struct iovec iov = {(void *)buf, len};
    return send_guarded(conn, &(struct vd_send_args){&iov, 1, flags, context, tag, 0});
}

int vd_send(struct vd_conn *conn, const void *buf, size_t len, void *context)
{
    if (VD_LIKELY(!conn->worker->guarded && send_at_once(conn, buf, len, 0, 0, 0, context)))
        return 0;
    return send_flat(conn, buf, len, 0, context, 0);
}

int vd_send_tagged(struct vd_conn *conn, const void *buf, size_t len, uint64_t tag, void *context)
{
    if (VD_LIKELY(!conn->worker->guarded && send_at_once(conn, buf, len, VD_TAGGED, tag, 0, context)))
        return 0;
    return send_flat(conn, buf, len, tag, context, VD_TAGGED);
}
