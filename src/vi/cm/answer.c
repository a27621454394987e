/* SPDX-License-Identifier: BSD-2-Clause */
/* What a listener does about the packet that opens a link: match it, list its entries, or send the caller elsewhere. */
#include "vi/cm/conn.h"
#include "vi/cm/listener.h"

static void send_page(const struct vd_door *door, struct vd_channel *channel, const struct vd_cm_packet *request)
{
    struct vd_listener *listener = door->listener;
    const struct vd_query *query = &request->query;
    const bool filtered = (request->flags & VD_CM_FILTER) && !listener->is_directory;
    struct vd_cm_packet reply = {
        .type = VD_PKT_CONN_LIST_REPLY,
        .flags = door == listener->doors ? 0 : VD_CM_ALIAS,
        .page.link = listener->named,
    };
    if (query->cursor == 0 && !filtered && !(listener->opts.flags & VD_LISTEN_NAMED))
        vd_page_add(&reply.page, &(struct vd_item){.kind = VD_ITEM_OPEN});

    const struct vd_name *name = filtered ? &query->name : NULL;
    const bool resume = !filtered && listener->bookmark && listener->bookmark->serial <= query->cursor;
    for (struct vd_entry *entry = resume ? listener->bookmark : NULL;
         (entry = vd_entry_after(listener, name, entry));) {
        if (entry->serial <= query->cursor)
            continue;
        if (!vd_page_add(&reply.page, &entry->item)) {
            reply.flags |= VD_CM_MORE;
            break;
        }
        reply.page.cursor = entry->serial;
        listener->bookmark = entry;
    }
    vd_channel_send(channel, &reply);
}

/* The link that @request had better come over, or VD_LINK_AUTO if this one will do. */
static enum vd_link_kind better_link(const struct vd_door *door, const struct vd_link *link, unsigned flags)
{
    const enum vd_link_kind only = door->listener->only;
    if (link->kind == VD_LINK_SHM)
        return only == VD_LINK_SHM ? VD_LINK_AUTO : only;
    const bool card_to_card = link->kind == VD_LINK_RDMA && (flags & VD_CM_ON_CARD);
    return (flags & VD_CM_MAY_MOVE) && door->links[VD_LINK_RDMA] && !card_to_card ? VD_LINK_RDMA : VD_LINK_AUTO;
}

static void send_move(const struct vd_door *door, struct vd_channel *channel, enum vd_link_kind kind)
{
    const struct vd_cm_packet move = {
        .type = VD_PKT_CONN_NOMATCH,
        .handshake = {.reason = VD_REFUSAL_MOVE, .link = kind, .port = vd_addr_port(&door->links[kind]->addr)},
    };
    vd_channel_send_last(channel, &move);
}

static struct vd_entry *find_name(const struct vd_listener *listener, const struct vd_name *name)
{
    struct vd_entry *entry = vd_entry_after(listener, name, NULL);
    while (entry && entry->item.kind != VD_ITEM_NAME)
        entry = vd_entry_after(listener, name, entry);
    return entry;
}

static void match_client(struct vd_listener *listener, struct vd_channel *channel, const struct vd_cm_packet *request)
{
    struct vd_entry *entry = find_name(listener, &request->handshake.to);
    if (!entry && (listener->opts.flags & VD_LISTEN_NAMED))
        vd_channel_refuse(channel, VD_PKT_CONN_NOMATCH, VD_REFUSAL_PLAIN);
    else if (listener->requests.count >= listener->opts.backlog ||
             vd_cm_conn_announce(listener, channel, request, entry ? entry->context : listener->opts.context) < 0)
        vd_channel_refuse(channel, VD_PKT_CONN_REJECT, VD_REFUSAL_BUSY);
    else if (entry && entry->once)
        vd_entry_free(entry);
}

static void take_request(const struct vd_door *door, struct vd_channel *channel, const struct vd_cm_packet *request)
{
    const enum vd_link_kind better = better_link(door, channel->link, request->flags);
    if (better != VD_LINK_AUTO)
        send_move(door, channel, better);
    else if (!vd_terms_valid(&request->handshake.terms))
        vd_channel_free(channel);
    else if (request->type == VD_PKT_CONN_PEER_REQ)
        vd_peer_match(door->listener, channel, request);
    else
        match_client(door->listener, channel, request);
}

static void caller_spoke(struct vd_channel *channel, const struct vd_cm_packet *packet)
{
    const struct vd_door *door = channel->owner;
    if (packet->type == VD_PKT_CONN_REQ || packet->type == VD_PKT_CONN_PEER_REQ)
        take_request(door, channel, packet);
    else if (packet->type == VD_PKT_CONN_LIST_REQ)
        send_page(door, channel, packet);
    else if (packet->type == VD_PKT_ALIVE)
        vd_directory_admit(door->listener, channel, packet);
    else
        vd_channel_free(channel);
}

void vd_door_accepted(struct vd_link_listener *source, struct vd_link *link)
{
    static const struct vd_channel_handler handler = {.packet = caller_spoke};
    struct vd_door *door = source->owner;
    struct vd_listener *listener = door->listener;
    struct vd_channel *channel = vd_channel_adopt(listener->cm, link, &handler, door);
    if (!channel)
        return;
    vd_channel_crowd(channel, &listener->callers, vd_max(listener->opts.backlog, VD_CM_CROWD_MAX));
    if (!(listener->opts.flags & VD_LISTEN_PATIENT))
        vd_channel_expire(channel, vd_deadline(listener->cm->worker->timeout_ms));
}
