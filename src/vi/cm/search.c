/* SPDX-License-Identifier: BSD-2-Clause */
/* Finds the listener for an outgoing connection: at the addresses given, by a lookup, or where a listener sends it. */
#include "vi/cm/conn.h"

#include <errno.h>
#include <stdlib.h>

/* A pending peer is found by the later one, so looking again is only for a directory that was changing hands. */
#define REST_FIRST_MS 1000
#define REST_MAX_MS 2000

static bool is_peer(const struct vd_cm_conn *self)
{
    return self->state >= VD_CM_PEER_AWAIT_LINK;
}

static void drop_channel(struct vd_cm_conn *self)
{
    vd_channel_free(self->channel);
    self->channel = NULL;
}

void vd_search_stop(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    drop_channel(self);
    vd_survey_leave(&search->seeker);
    vd_timer_stop(self->cm->worker, &search->rest);
    free(search->hits);
    search->hits = NULL;
    search->hit_count = search->hits_tried = 0;
    search->moved_from = VD_LINK_AUTO;
}

static void out_of_memory(struct vd_cm_conn *self)
{
    vd_cause_set(&self->cause, -ENOMEM, "out of memory");
    vd_cm_conn_event(self, VD_CM_EV_GIVE_UP);
}

/* Returns whether the channel exists. */
static bool dial(struct vd_cm_conn *self, const struct vd_addr *addrs, size_t count, uint32_t stagger_ms)
{
    /* The link is patient because the deadline is the connection's, which may be longer than the worker's. */
    const struct vd_dial_plan plan = {
        .addrs = addrs,
        .count = count,
        .stagger_ms = stagger_ms,
        .opts = {.patient = true, .any_user = self->flags & VD_CONN_ANY_USER},
    };
    self->channel = vd_channel_dial(self->cm, &plan, &vd_cm_conn_handler, self);
    return self->channel != NULL;
}

static bool dial_hit(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    search->moved_from = VD_LINK_AUTO;
    return dial(self, &search->hits[search->hits_tried++], 1, 0);
}

static bool is_absence(int status)
{
    return status == -ENXIO || status == -ECONNREFUSED || status == -ECONNRESET;
}

/* A peer goes on waiting unless its other end cannot be reached or will not have it. */
static void exhausted(struct vd_cm_conn *self)
{
    const int status = self->cause.status;
    const bool may_pass = is_absence(status) || status == -ETIMEDOUT || status == -EMFILE;
    vd_cm_conn_event(self, may_pass ? VD_CM_EV_NOBODY : VD_CM_EV_GIVE_UP);
}

void vd_search_next(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    drop_channel(self);
    if (search->hit_count > 0 && self->cause.status != -ENXIO && is_absence(self->cause.status)) {
        const struct vd_cause gone = self->cause;
        vd_cause_set(&self->cause, -ENXIO, "the listener with the discriminator is out of reach: %s", gone.text);
    }
    if (search->hits_tried < search->hit_count) {
        if (!dial_hit(self))
            out_of_memory(self);
    } else if (!search->seeker.survey) {
        exhausted(self);
    }
}

static void found(struct vd_seeker *seeker, const struct vd_addr *addr, const struct vd_item *item)
{
    struct vd_cm_conn *self = VD_CONTAINER(seeker, struct vd_cm_conn, search.seeker);
    struct vd_search *search = &self->search;
    if (item->kind != (is_peer(self) ? VD_ITEM_PEER : VD_ITEM_NAME))
        return;
    for (size_t i = 0; i < search->hit_count; i++) {
        if (vd_addr_same_host(&search->hits[i], addr) && vd_addr_port(&search->hits[i]) == vd_addr_port(addr))
            return;
    }
    struct vd_addr *hits = reallocarray(search->hits, search->hit_count + 1, sizeof(*hits));
    if (hits) {
        search->hits = hits;
        hits[search->hit_count] = *addr;
        hits[search->hit_count++].link = search->targets[0].link;
    }
    if (!hits || (!self->channel && !dial_hit(self)))
        vd_cause_set(&self->cause, -ENOMEM, "out of memory");
}

static void surveyed(struct vd_seeker *seeker, const struct vd_cause *cause)
{
    struct vd_cm_conn *self = VD_CONTAINER(seeker, struct vd_cm_conn, search.seeker);
    if (self->channel)
        return;
    char text[VD_ADDR_TEXT_MAX];
    vd_addr_text(&self->search.targets[0], text);
    if (is_absence(cause->status))
        vd_cause_set(&self->cause, -ENXIO, "nobody waits on the discriminator: there is no directory at %s", text);
    else if (cause->status < 0)
        self->cause = *cause;
    else if (self->cause.status == 0)
        vd_cause_set(&self->cause, -ENXIO, "nobody waits on the discriminator%s", cause->text);
    exhausted(self);
}

static bool any_local(const struct vd_search *search)
{
    for (size_t i = 0; i < search->target_count; i++) {
        if (vd_addr_is_local(&search->targets[i]))
            return true;
    }
    return false;
}

static bool look_up(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    search->seeker = (struct vd_seeker){
        .name = &self->ours.to,
        .patient = self->flags & VD_CONN_PATIENT,
        .found = found,
        .finished = surveyed,
    };
    return vd_survey_join(self->cm, search->targets, any_local(search) ? 0 : search->target_count, &search->seeker) ==
           0;
}

void vd_search_start(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    self->cause.status = 0;
    search->crossed = false;
    /* A path names one listener, so there is nothing to look up. */
    const bool lookup = (self->flags & VD_CONN_LOOKUP) && search->targets[0].any.sa_family != AF_UNIX;
    if (!(lookup ? look_up(self) : dial(self, search->targets, search->target_count, 0)))
        out_of_memory(self);
}

static void rested(struct vd_timer *timer)
{
    vd_search_start(VD_CONTAINER(timer, struct vd_cm_conn, search.rest));
}

void vd_search_rest(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    vd_search_stop(self);
    uint64_t deadline = vd_now();
    if (!search->crossed) {
        /* On a multiple of the period, so that many connects wake together and share one survey. */
        search->rest_ms = (uint32_t)vd_min(vd_max(2ULL * search->rest_ms, REST_FIRST_MS), REST_MAX_MS);
        const uint64_t period = search->rest_ms * VD_NS_PER_MS;
        deadline += period - deadline % period;
    }
    search->rest.fire = rested;
    vd_timer_start(self->cm->worker, &search->rest, deadline);
}

void vd_search_move(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    const enum vd_link_kind from = self->channel->link->kind;
    const enum vd_link_kind to = self->theirs.link;
    struct vd_addr addrs[2] = {self->channel->target, self->channel->target};
    drop_channel(self);

    const bool sensible = to == VD_LINK_RDMA || (to == VD_LINK_TCP && from == VD_LINK_SHM);
    if (!sensible || search->moved_from != VD_LINK_AUTO || addrs[0].any.sa_family == AF_UNIX) {
        vd_cause_set(&self->cause, -EPROTO, "the listener sent the request on to a link that makes no sense");
        vd_cm_conn_event(self, VD_CM_EV_GIVE_UP);
        return;
    }
    if (addrs[0].link != VD_LINK_AUTO && addrs[0].link != to) {
        vd_cause_set(&self->cause, -ECONNREFUSED, "the listener takes requests only over %s, and %s was asked for",
                     vd_link_name(to), vd_link_name(addrs[0].link));
        vd_cm_conn_event(self, VD_CM_EV_GIVE_UP);
        return;
    }
    /* If the card does not get through, the link that did is the second best. */
    search->moved_from = from;
    addrs[0].link = to;
    vd_addr_set_port(&addrs[0], self->theirs.port);
    addrs[1].link = from;
    if (!dial(self, addrs, from == VD_LINK_SHM ? 1 : 2, VD_CARD_PATIENCE_MS))
        out_of_memory(self);
}

static enum vd_choice why_this_link(const struct vd_search *search, const struct vd_channel *channel)
{
    const bool on_card = channel->link->kind == VD_LINK_RDMA;
    if (search->moved_from == VD_LINK_SHM)
        return on_card ? VD_CHOICE_CARD_ONLY : VD_CHOICE_NO_SHM;
    if (search->moved_from == VD_LINK_TCP)
        return on_card ? VD_CHOICE_CARDS : VD_CHOICE_NO_CARD_ROUTE;
    if (channel->target.any.sa_family == AF_UNIX)
        return VD_CHOICE_PATH;
    return channel->choice != VD_CHOICE_UNKNOWN ? channel->choice : search->forced;
}

void vd_search_ask(struct vd_cm_conn *self)
{
    struct vd_search *search = &self->search;
    struct vd_channel *channel = self->channel;
    const bool on_card = channel->link->kind == VD_LINK_RDMA;
    search->choice = why_this_link(search, channel);

    struct vd_cm_packet request =
        vd_cm_conn_packet(self, is_peer(self) ? VD_PKT_CONN_PEER_REQ : VD_PKT_CONN_REQ, channel->link);
    request.handshake.reason = search->choice;
    if (on_card)
        request.flags |= VD_CM_ON_CARD;
    if (search->moved_from == VD_LINK_AUTO && (on_card || search->choice == VD_CHOICE_NO_CARD_THERE))
        request.flags |= VD_CM_MAY_MOVE;
    vd_channel_open(channel, &request);
}
