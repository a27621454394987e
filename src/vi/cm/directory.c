/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The directory of an address, with no daemon. Whichever listener binds the known port first holds it, and the others
 * are its members. When their links to it end they race for the port again, and the kernel picks one winner.
 */
#include "vi/cm/listener.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdlib.h>

#define ALIVE_PERIOD_MS 2000
#define RETRY_FIRST_MS 2
#define JOIN_WAIT_MS 1000

struct membership {
    struct vd_node node;
    struct vd_cm *cm;
    struct vd_addr addr; /* the directory's */
    struct vd_endpoint endpoint;
    struct vd_listener *held;   /* if we hold the directory */
    struct vd_channel *channel; /* or else, to the one who does */
    struct vd_timer timer;      /* for the next ALIVE, or with no channel the next attempt */
    uint32_t retry_ms;
    bool settled; /* we have been listed, or waiting for that is of no use */
};

/* ---- The holder ---- */

static void member_lost(void *owner, const struct vd_cause *cause)
{
    (void)cause;
    vd_entry_free(owner);
}

static void member_spoke(struct vd_channel *channel, const struct vd_cm_packet *packet)
{
    if (packet->type != VD_PKT_ALIVE) {
        vd_entry_free(channel->owner);
        vd_channel_free(channel);
        return;
    }
    vd_channel_expire(channel, vd_deadline((int64_t)ALIVE_PERIOD_MS + channel->cm->worker->timeout_ms));
    vd_channel_send(channel, &(struct vd_cm_packet){.type = VD_PKT_ALIVE, .endpoint = packet->endpoint});
}

void vd_directory_admit(struct vd_listener *directory, struct vd_channel *channel, const struct vd_cm_packet *alive)
{
    static const struct vd_channel_handler handler = {.packet = member_spoke, .lost = member_lost};
    const struct vd_item item = vd_endpoint_item(alive->endpoint);
    struct vd_entry *entry;
    if (!directory->is_directory || !vd_addr_is_local(&channel->link->peer)) {
        vd_channel_refuse(channel, VD_PKT_CONN_REJECT, VD_REFUSAL_PLAIN);
    } else if (vd_entry_add(directory, &item, channel, &entry) < 0) {
        vd_channel_refuse(channel, VD_PKT_CONN_REJECT, VD_REFUSAL_BUSY);
    } else {
        vd_seat_leave(&channel->seat);
        channel->handler = &handler;
        channel->owner = entry;
        member_spoke(channel, alive);
    }
}

/* ---- A member ---- */

static void holder_lost(void *owner, const struct vd_cause *cause)
{
    struct membership *membership = owner;
    const bool vacant = cause->status == -ECONNREFUSED || cause->status == -ECONNRESET;
    char text[VD_ADDR_TEXT_MAX];
    VD_LOG(vacant ? VD_LOG_DEBUG : VD_LOG_WARN, "not listed in the directory at %s: %s",
           vd_addr_text(&membership->addr, text), cause->text);
    membership->channel = NULL;
    membership->settled |= !vacant;
    vd_timer_start(membership->cm->worker, &membership->timer, vd_deadline(membership->retry_ms));
    membership->retry_ms = (uint32_t)vd_min(vd_max(2ULL * membership->retry_ms, RETRY_FIRST_MS), ALIVE_PERIOD_MS);
}

static void holder_reached(struct vd_channel *channel)
{
    const struct membership *membership = channel->owner;
    vd_channel_open(channel, &(struct vd_cm_packet){.type = VD_PKT_ALIVE, .endpoint = membership->endpoint});
}

/* The next ALIVE waits for this echo of the last, so a holder that is stopped does not fill the link. */
static void holder_spoke(struct vd_channel *channel, const struct vd_cm_packet *packet)
{
    struct membership *membership = channel->owner;
    if (packet->type != VD_PKT_ALIVE) {
        struct vd_cause cause;
        vd_cm_unwanted(packet, &cause);
        vd_channel_free(channel);
        holder_lost(membership, &cause);
        return;
    }
    membership->settled = true;
    membership->retry_ms = 0;
    vd_timer_start(membership->cm->worker, &membership->timer, vd_deadline(ALIVE_PERIOD_MS));
}

static int hold(struct membership *membership, struct vd_cause *cause)
{
    struct vd_worker *worker = membership->cm->worker;
    const int status = vd_listener_open_directory(membership->cm, &membership->addr, &membership->held);
    if (status < 0)
        return vd_cause_set(cause, status, "%s", worker->cause);

    const struct vd_item item = vd_endpoint_item(membership->endpoint);
    struct vd_entry *entry;
    if (vd_entry_add(membership->held, &item, NULL, &entry) < 0) {
        vd_listener_free(membership->held);
        membership->held = NULL;
        return vd_cause_set(cause, -ENOMEM, "out of memory");
    }
    char text[VD_ADDR_TEXT_MAX];
    VD_LOG(VD_LOG_INFO, "holding the directory at %s", vd_addr_text(&membership->addr, text));
    membership->settled = true;
    return 0;
}

static void hold_or_join(struct membership *membership)
{
    static const struct vd_channel_handler handler = {
        .up = holder_reached, .packet = holder_spoke, .lost = holder_lost};
    struct vd_cause cause;
    if (hold(membership, &cause) == 0)
        return;
    if (cause.status == -EADDRINUSE) {
        const struct vd_dial_plan plan = {.addrs = &membership->addr, .count = 1, .opts.patient = true};
        membership->channel = vd_channel_dial(membership->cm, &plan, &handler, membership);
    }
    if (!membership->channel)
        holder_lost(membership, &cause);
}

static void timer_fired(struct vd_timer *timer)
{
    struct membership *membership = VD_CONTAINER(timer, struct membership, timer);
    if (membership->channel)
        vd_channel_send(membership->channel,
                        &(struct vd_cm_packet){.type = VD_PKT_ALIVE, .endpoint = membership->endpoint});
    else
        hold_or_join(membership);
}

static int join_at(struct vd_listener *listener, const struct vd_addr *addr)
{
    const uint16_t port = vd_addr_port(&listener->doors[0].addr);
    const uint16_t known = listener->opts.directory_port ? (uint16_t)listener->opts.directory_port : VD_DIRECTORY_PORT;
    /* No other host can ask on loopback, and a listener on the known port answers for itself. */
    if ((vd_addr_is_loopback(addr) && listener->opts.directory_port == 0) || port == known)
        return 0;

    struct membership *membership = malloc(sizeof(*membership));
    if (!membership)
        return -ENOMEM;
    *membership = (struct membership){
        .cm = listener->cm,
        .addr = *addr,
        .endpoint = {.port = port, .link = listener->only},
        .timer.fire = timer_fired,
    };
    membership->addr.link = VD_LINK_TCP;
    vd_addr_set_port(&membership->addr, known);
    vd_list_append(&listener->memberships, &membership->node);
    hold_or_join(membership);
    return 0;
}

/* A directory on the wildcard address could not share its port with those on single addresses. */
static int join_everywhere(struct vd_listener *listener, sa_family_t family)
{
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0)
        return -errno;
    int status = 0;
    for (const struct ifaddrs *entry = list; entry && status == 0; entry = entry->ifa_next) {
        struct vd_addr addr;
        if (entry->ifa_addr && vd_addr_import(entry->ifa_addr, &addr) == 0 &&
            (family == AF_INET6 || addr.any.sa_family == AF_INET))
            status = join_at(listener, &addr);
    }
    freeifaddrs(list);
    return status;
}

static bool all_settled(void *arg)
{
    const struct vd_listener *listener = arg;
    VD_EACH (node, &listener->memberships) {
        if (!VD_CONTAINER(node, struct membership, node)->settled)
            return false;
    }
    return true;
}

int vd_directory_join(struct vd_listener *listener)
{
    if (listener->only == VD_LINK_SHM)
        return 0;
    for (size_t i = 0; i < listener->door_count; i++) {
        const struct vd_addr *addr = &listener->doors[i].addr;
        const int status =
            vd_addr_is_wildcard(addr) ? join_everywhere(listener, addr->any.sa_family) : join_at(listener, addr);
        if (status < 0)
            return status;
    }
    /* A client may be told to come as soon as vd_listen() returns. A holder that is stopped lists us when it can. */
    if (!all_settled(listener))
        vd_worker_run_until(listener->cm->worker, all_settled, listener, vd_deadline(JOIN_WAIT_MS));
    return 0;
}

void vd_directory_leave(struct vd_listener *listener)
{
    VD_EACH (node, &listener->memberships) {
        struct membership *membership = VD_CONTAINER(node, struct membership, node);
        vd_timer_stop(membership->cm->worker, &membership->timer);
        vd_channel_free(membership->channel);
        if (membership->held)
            vd_listener_free(membership->held);
        free(membership);
    }
    vd_list_init(&listener->memberships);
}
