/* SPDX-License-Identifier: BSD-2-Clause */
/* The link's upcalls on an established connection: each packet goes to the file that deals with it. */
#include "vi/incoming.h"
#include "vi/outgoing.h"

#include <errno.h>

static void on_report(struct vd_conn *conn, const struct vd_packet *packet)
{
    if (packet->report == VD_REPORT_CREDIT)
        vd_control_take_credit(conn, packet);
    else if (packet->report == VD_REPORT_CLOSE)
        vd_conn_peer_closed(conn);
    else if (packet->report == VD_REPORT_RESULT && packet->id == 0)
        vd_control_take_answer(conn);
    else if (packet->report != VD_REPORT_ASK)
        vd_outgoing_on_report(conn, packet);
    else if (!conn->rx.fault)
        vd_control_report(conn, VD_REPORT_RESULT, packet->id, 0, 0);
}

static void on_done(struct vd_conn *conn, const struct vd_packet *packet)
{
    const bool put = packet->type == VD_PKT_PUT_DONE || packet->type == VD_PKT_PUT_DONE_IMM;
    if (!put || !(packet->flags & VD_WIRE_DIRECT))
        vd_transfer_on_done(conn, packet);
    else if (!conn->rx.fault)
        vd_target_on_direct_put(conn, packet);
}

static const struct {
    void (*handle)(struct vd_conn *conn, const struct vd_packet *packet);
    bool begins; /* an operation, which nothing may do behind one that has failed */
} handlers[VD_PKT_LIMIT] = {
    [VD_PKT_3WAY_REQ] = {vd_message_on_request, true},
    [VD_PKT_PUT_REQ] = {vd_target_on_request, true},
    [VD_PKT_PUT_REQ_IMM] = {vd_target_on_request, true},
    [VD_PKT_GET_REQ] = {vd_target_on_request, true},
    [VD_PKT_ATOMIC_REQ] = {vd_target_on_atomic, true},
    [VD_PKT_MAP_REQ] = {vd_target_on_map, true},
    [VD_PKT_3WAY_OK] = {vd_outgoing_on_ok, false},
    [VD_PKT_PUT_OK] = {vd_outgoing_on_ok, false},
    [VD_PKT_GET_OK] = {vd_outgoing_on_ok, false},
    [VD_PKT_MAP_OK] = {vd_rma_on_map_ok, false},
    [VD_PKT_3WAY_DONE] = {on_done, false},
    [VD_PKT_3WAY_DONE_IMM] = {on_done, false},
    [VD_PKT_PUT_DONE] = {on_done, false},
    [VD_PKT_PUT_DONE_IMM] = {on_done, false},
    [VD_PKT_GET_DONE] = {on_done, false},
    [VD_PKT_REPORT] = {on_report, false},
};

static void on_control(struct vd_conn *conn, const uint8_t *data, size_t len)
{
    struct vd_packet packet;
    conn->alive.heard++;
    if (vd_packet_decode(data, len, &packet) != 0 || (handlers[packet.type].begins && packet.id == 0))
        vd_conn_violated(conn, "a packet that is malformed or of an unknown type");
    else if (handlers[packet.type].handle && !(handlers[packet.type].begins && conn->rx.fault))
        handlers[packet.type].handle(conn, &packet);
}

void vd_dispatch_packet(struct vd_link *link, const uint8_t *data, size_t len, bool more)
{
    struct vd_conn *conn = link->owner;
    const uint8_t type = len > 0 ? *(const volatile uint8_t *)data : 0;
    link->sink = (struct vd_cursor){0};
    if (conn->state != VD_CONN_OPEN)
        return;
    if (VD_UNLIKELY(vd_log_level >= VD_LOG_TRACE) && vd_packet_name(type))
        VD_TRACE_PACKET(link, "recv", type, len);
    conn->rx.owed_slots += link->recv_slots != 0;
    if (!vd_is_eager(type))
        on_control(conn, data, len);
    else if (!conn->rx.fault)
        vd_message_on_eager(conn, data, len, more);
    if (link->recv_slots != 0 && conn->rx.owed_slots >= link->recv_slots / 2)
        vd_control_return_credit(conn);
}

static void on_rest(struct vd_link *link, size_t len)
{
    vd_message_on_rest(link->owner, len);
}

static void on_writable(struct vd_link *link)
{
    vd_backlog_pump(link->owner);
    vd_conn_settled(link->owner);
}

void vd_dispatch_choose(struct vd_conn *conn)
{
    static const struct vd_link_handler quick = {.message = vd_deliver_packet,
                                                 .rest = on_rest,
                                                 .writable = on_writable,
                                                 .closed = vd_conn_link_closed,
                                                 .messages = vd_deliver_packets};
    static const struct vd_link_handler careful = {
        .message = vd_dispatch_packet, .rest = on_rest, .writable = on_writable, .closed = vd_conn_link_closed};
    const bool plain = !conn->closing && !conn->rx.fault && conn->link->recv_slots == 0 && vd_log_level < VD_LOG_TRACE;
    conn->link->handler = plain ? &quick : &careful;
}
