/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Each address is a leg that tries its links in turn. A leg starts when the one before has failed or has had its head
 * start (RFC 8305), so an address that swallows packets does not use up the time-out. Nothing is sent on a link here,
 * which makes it safe to drop the ones that lose.
 */
#include "vi/cm/dial.h"

#include <errno.h>
#include <stdlib.h>

#define STAGGER_MS 250

struct leg {
    struct vd_dial *dial;
    struct vd_addr addr;
    struct vd_link *link;   /* while one is coming up */
    enum vd_link_kind kind; /* the last one tried */
    enum vd_choice choice;
    struct vd_timer card_timer;
};

struct vd_dial {
    struct vd_worker *worker;
    struct vd_link_opts opts;
    void (*done)(void *owner, const struct vd_dial_result *result);
    void *owner;
    uint32_t stagger_ms;
    struct vd_timer stagger;
    struct vd_task failure;
    struct vd_cause cause;
    size_t started, count;
    struct leg legs[];
};

static const struct vd_link_handler leg_handler;

const char *vd_choice_text(unsigned choice)
{
    static const char *const texts[VD_CHOICE_COUNT] = {
        [VD_CHOICE_UNKNOWN] = "the client chose this link",
        [VD_CHOICE_SCHEME] = "the address names this link",
        [VD_CHOICE_SETTING] = "VIADUCT_LINK names this link",
        [VD_CHOICE_PATH] = "a unix: path means shared memory",
        [VD_CHOICE_SAME_HOST] = "both ends are on this host",
        [VD_CHOICE_NO_SHM] = "the listener offers no shared memory",
        [VD_CHOICE_OTHER_USER] = "the two ends belong to different users",
        [VD_CHOICE_SHM_FAILED] = "shared memory could not be set up",
        [VD_CHOICE_NO_CARD_THERE] = "the peer is on another host, and the listener has no RDMA card",
        [VD_CHOICE_NO_CARD_ROUTE] =
            "the peer is on another host, and no RDMA card of the client's reaches the listener",
        [VD_CHOICE_CARDS] = "both ends have an RDMA card on the route",
        [VD_CHOICE_CARD_ONLY] = "the listener takes requests only on its RDMA card",
        [VD_CHOICE_MIXED] = "one end uses an iWARP card and the other TCP",
    };
    return texts[choice < VD_CHOICE_COUNT ? choice : VD_CHOICE_UNKNOWN];
}

int vd_choose_forced(struct vd_worker *worker, struct vd_addr *addr)
{
    char text[VD_ADDR_TEXT_MAX];
    vd_addr_unmap(addr);
    if (addr->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&addr->in6.sin6_addr) && addr->in6.sin6_scope_id == 0)
        return vd_worker_fail(worker, -EINVAL, "%s is link-local and needs a zone, as in [fe80::1%%eth0]:7000",
                              vd_addr_text(addr, text));

    const enum vd_link_kind named = addr->any.sa_family == AF_UNIX ? VD_LINK_SHM : addr->link;
    const enum vd_link_kind set = worker->settings.link;
    if (named != VD_LINK_AUTO && set != VD_LINK_AUTO && named != set)
        return vd_worker_fail(worker, -EINVAL, "%s needs the %s link, but VIADUCT_LINK is %s", vd_addr_text(addr, text),
                              vd_link_name(named), vd_link_name(set));
    addr->link = named != VD_LINK_AUTO ? named : set;
    return 0;
}

void vd_dial_cancel(struct vd_dial *dial)
{
    for (size_t i = 0; i < dial->started; i++) {
        vd_timer_stop(dial->worker, &dial->legs[i].card_timer);
        if (dial->legs[i].link)
            vd_link_destroy(dial->legs[i].link);
    }
    vd_timer_stop(dial->worker, &dial->stagger);
    vd_task_cancel(&dial->failure);
    free(dial);
}

static void finish(struct vd_dial *dial, const struct vd_dial_result *result)
{
    void (*done)(void *, const struct vd_dial_result *) = dial->done;
    void *owner = dial->owner;
    vd_dial_cancel(dial);
    done(owner, result);
}

static void report_failure(struct vd_task *task)
{
    struct vd_dial *dial = VD_CONTAINER(task, struct vd_dial, failure);
    finish(dial, &(struct vd_dial_result){.cause = dial->cause});
}

/* How much a failure tells the user: that `localhost` has no IPv6 says less than that nobody listens there. */
static int weight(int status)
{
    switch (-status) {
    case 0:
        return 0;
    case EADDRNOTAVAIL:
    case EAFNOSUPPORT:
    case EHOSTUNREACH:
    case ENETUNREACH:
    case ENODEV:
        return 1;
    case ECONNREFUSED:
        return 2;
    default:
        return 3;
    }
}

static bool is_last_resort(const struct leg *leg)
{
    return leg->addr.link == VD_LINK_AUTO && leg->kind == VD_LINK_RDMA;
}

/* Notes that leg->kind has failed, and moves on to the next. Returns false if there is none. */
static bool fall_back(struct leg *leg, int status, const char *text)
{
    char where[VD_ADDR_TEXT_MAX];
    VD_LOG(VD_LOG_DEBUG, "no %s link to %s: %s", vd_link_name(leg->kind), vd_addr_text(&leg->addr, where), text);
    const bool chosen = leg->addr.link == VD_LINK_AUTO;
    const bool absent = chosen && leg->kind == VD_LINK_SHM && status == -ECONNREFUSED;
    if (!absent && !is_last_resort(leg) && weight(status) > weight(leg->dial->cause.status))
        vd_cause_set(&leg->dial->cause, status, "%s", text);

    if (chosen && leg->kind == VD_LINK_SHM) {
        leg->kind = VD_LINK_TCP;
        leg->choice = absent ? VD_CHOICE_NO_SHM : status == -EPERM ? VD_CHOICE_OTHER_USER : VD_CHOICE_SHM_FAILED;
        return true;
    }
    /* On InfiniBand and RoCE a listener may hold the card's port alone. */
    if (chosen && leg->kind == VD_LINK_TCP && status == -ECONNREFUSED && !vd_addr_is_loopback(&leg->addr)) {
        leg->kind = VD_LINK_RDMA;
        leg->choice = VD_CHOICE_CARD_ONLY;
        return true;
    }
    return false;
}

static int connect_leg(struct leg *leg, struct vd_cause *cause)
{
    struct vd_dial *dial = leg->dial;
    struct vd_addr addr = leg->addr;
    addr.link = VD_LINK_AUTO;
    char text[VD_ADDR_TEXT_MAX];
    if (leg->addr.link == VD_LINK_SHM && !vd_addr_is_local(&addr))
        return vd_cause_set(cause, -EHOSTUNREACH, "shared memory cannot reach %s, which is not on this host",
                            vd_addr_text(&addr, text));

    const int status = vd_link_connect(dial->worker, leg->kind, &addr, &dial->opts, &leg_handler, leg, &leg->link);
    if (status < 0)
        return vd_cause_set(cause, status, "%s", dial->worker->cause);
    if (is_last_resort(leg))
        vd_timer_start(dial->worker, &leg->card_timer, vd_deadline(VD_CARD_PATIENCE_MS));
    return 0;
}

/* Returns whether a link is coming up. */
static bool try_links(struct leg *leg)
{
    struct vd_cause cause;
    while (connect_leg(leg, &cause) < 0) {
        leg->link = NULL;
        if (!fall_back(leg, cause.status, cause.text))
            return false;
    }
    return true;
}

static bool start_leg(struct leg *leg)
{
    leg->kind = leg->addr.link;
    if (leg->kind == VD_LINK_AUTO) {
        const bool local = vd_addr_is_local(&leg->addr);
        leg->kind = local ? VD_LINK_SHM : VD_LINK_TCP;
        leg->choice = local ? VD_CHOICE_SAME_HOST : VD_CHOICE_NO_CARD_THERE;
    }
    return try_links(leg);
}

static void start_next_leg(struct vd_dial *dial)
{
    while (dial->started < dial->count && !start_leg(&dial->legs[dial->started++]))
        continue;
    if (dial->started < dial->count)
        vd_timer_start(dial->worker, &dial->stagger, vd_deadline(dial->stagger_ms));
    for (size_t i = 0; i < dial->started; i++) {
        if (dial->legs[i].link)
            return;
    }
    vd_task_queue(dial->worker, &dial->failure);
}

static void stagger_passed(struct vd_timer *timer)
{
    start_next_leg(VD_CONTAINER(timer, struct vd_dial, stagger));
}

static void leg_failed(struct leg *leg, int status, const char *text)
{
    const bool more = fall_back(leg, status, text);
    vd_timer_stop(leg->dial->worker, &leg->card_timer);
    vd_link_destroy(leg->link);
    leg->link = NULL;
    if (!more || !try_links(leg))
        start_next_leg(leg->dial);
}

static void card_is_silent(struct vd_timer *timer)
{
    leg_failed(VD_CONTAINER(timer, struct leg, card_timer), -ETIMEDOUT, "no answer");
}

static void leg_connected(struct vd_link *link)
{
    struct leg *leg = link->owner;
    leg->link = NULL;
    finish(leg->dial, &(struct vd_dial_result){.link = link, .addr = leg->addr, .choice = leg->choice});
}

static void leg_closed(struct vd_link *link, const struct vd_link_end *end)
{
    struct leg *leg = link->owner;
    if (end->status != -EPERM) {
        leg_failed(leg, end->status, end->text);
        return;
    }
    /* The listener itself has turned us down, and another link is no way round that. */
    struct vd_dial_result result = {0};
    vd_cause_set(&result.cause, end->status, "%s", end->text);
    finish(leg->dial, &result);
}

static const struct vd_link_handler leg_handler = {.connected = leg_connected, .closed = leg_closed};

struct vd_dial *vd_dial_start(struct vd_worker *worker, const struct vd_dial_plan *plan,
                              void (*done)(void *owner, const struct vd_dial_result *result), void *owner)
{
    struct vd_dial *dial = calloc(1, sizeof(*dial) + plan->count * sizeof(dial->legs[0]));
    if (!dial)
        return NULL;
    dial->worker = worker;
    dial->opts = plan->opts;
    dial->done = done;
    dial->owner = owner;
    dial->stagger_ms = plan->stagger_ms ? plan->stagger_ms : STAGGER_MS;
    dial->stagger.fire = stagger_passed;
    vd_task_init(&dial->failure, report_failure);
    dial->count = plan->count;
    for (size_t i = 0; i < plan->count; i++)
        dial->legs[i] = (struct leg){.dial = dial, .addr = plan->addrs[i], .card_timer.fire = card_is_silent};
    start_next_leg(dial);
    return dial;
}
