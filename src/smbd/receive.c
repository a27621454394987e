/* SPDX-License-Identifier: BSD-2-Clause */
/* The way in: the link's Sends are checked and copied out at once, and whole messages wait for the reader. */
#include "smbd/conn.h"

#include <stdlib.h>

void vd_smbd_trace(const struct vd_smbd_conn *conn, const char *verb, const struct vd_smbd_transfer *header)
{
    if (conn->opts.flags & VD_SMBD_TRACE)
        vd_smbd_log(conn, "%s: requested %u, granted %u, flags %u, offset %u, length %u, remaining %u", verb,
                    header->credits_requested, header->credits_granted, header->flags, header->data_offset,
                    header->data_length, header->remaining_length);
}

/*
 * Only whole messages count, since the reader can always take those. A reader that is behind may itself be waiting to
 * send, so the peer keeps the one credit that lets it grant; the second bound stops what that lets through.
 */
static void gauge_pressure(struct vd_smbd_conn *conn)
{
    const size_t behind = conn->opts.queue_size;
    const size_t full = 2 * (behind + conn->opts.max_fragmented_size) + 2 * conn->outbox.size;
    conn->flow.pressure = conn->inbox.size < behind ? VD_SMBD_OPEN
                          : conn->inbox.size < full ? VD_SMBD_BEHIND
                                                    : VD_SMBD_FULL;
}

static void reassemble(struct vd_smbd_conn *conn, const struct vd_smbd_transfer *header, const uint8_t *payload)
{
    if (!conn->partial)
        conn->partial = vd_smbd_parcel_create((size_t)header->data_length + header->remaining_length);
    struct vd_smbd_parcel *parcel = conn->partial;
    if (!parcel) {
        vd_smbd_end(conn, -ENOMEM, "out of memory");
        return;
    }
    memcpy(parcel->bytes + parcel->done, payload, header->data_length);
    parcel->done += header->data_length;
    if (header->remaining_length > 0)
        return;

    parcel->message.invalidated = conn->invalidated;
    conn->invalidated = 0;
    conn->partial = NULL;
    vd_smbd_queue_push(&conn->inbox, parcel);
    gauge_pressure(conn);
    if (!conn->message_announced)
        vd_smbd_announce(conn);
    conn->message_announced = true;
}

void vd_smbd_take_transfer(struct vd_smbd_conn *conn, const uint8_t *bytes, size_t len, uint32_t invalidated)
{
    struct vd_smbd_transfer header;
    if (vd_smbd_transfer_decode(bytes, len, &header) < 0) {
        vd_smbd_end(conn, -EPROTO, "a Data Transfer has only %zu bytes", len);
        return;
    }
    vd_smbd_trace(conn, "received", &header);
    const char *fault = vd_smbd_flow_receive(&conn->flow, &header, len);
    if (fault) {
        vd_smbd_end(conn, len > conn->flow.receive_size ? -EMSGSIZE : -EPROTO, "bad Data Transfer: %s", fault);
        return;
    }
    conn->transfers_received++;
    vd_smbd_heard(conn);
    if (invalidated != 0)
        conn->invalidated = invalidated;
    /* Later, so that one grant answers all that arrived together. */
    vd_task_queue(conn->worker, &conn->task);
    if (header.data_length > 0 && !conn->released)
        reassemble(conn, &header, bytes + header.data_offset);
}

static void take_send(struct vd_smbd_conn *conn, const uint8_t *bytes, size_t len)
{
    const uint32_t room = vd_smbd_receive_room(&conn->opts);
    const uint32_t invalidated = conn->link->invalidated;
    if (conn->released && !conn->negotiated)
        return;
    if (len > room)
        vd_smbd_end(conn, -EMSGSIZE, "a Send of %zu bytes is longer than our receives of %u", len, room);
    else if (vd_smbd_manual(conn) && !conn->released)
        vd_smbd_take_raw(conn, bytes, len, invalidated);
    else if (conn->negotiated)
        vd_smbd_take_transfer(conn, bytes, len, invalidated);
    else if (conn->listener)
        vd_smbd_take_request(conn, bytes, len);
    else
        vd_smbd_take_response(conn, bytes, len);
}

void vd_smbd_on_message(struct vd_link *link, const uint8_t *data, size_t len, bool more)
{
    struct vd_smbd_conn *conn = link->owner;
    if (!more) {
        take_send(conn, data, len);
        return;
    }
    const size_t room = vd_smbd_receive_room(&conn->opts);
    if (!conn->staging)
        conn->staging = malloc(room);
    if (!conn->staging) {
        vd_smbd_end(conn, -ENOMEM, "out of memory");
        return;
    }
    const size_t kept = vd_min(len, room);
    memcpy(conn->staging, data, kept);
    conn->staged = len;
    link->sink = vd_cursor_flat(conn->staging + kept, room - kept);
}

void vd_smbd_on_rest(struct vd_link *link, size_t len)
{
    struct vd_smbd_conn *conn = link->owner;
    take_send(conn, conn->staging, conn->staged + len);
}

static bool has_message(const struct vd_smbd_conn *conn)
{
    return conn->inbox.count > 0;
}

int vd_smbd_recv(struct vd_smbd_conn *conn, struct vd_smbd_message **out, int timeout_ms)
{
    vd_smbd_enter(conn);
    const int status = vd_smbd_drive(conn, has_message, vd_smbd_deadline(&conn->opts, timeout_ms));
    conn->message_announced = false;
    if (status < 0)
        return vd_smbd_leave(conn, status);
    *out = &vd_smbd_queue_pop(&conn->inbox)->message;
    if (conn->flow.pressure != VD_SMBD_OPEN) {
        gauge_pressure(conn);
        vd_smbd_pump(conn);
    }
    return vd_smbd_leave(conn, 0);
}
