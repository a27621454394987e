/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * A survey runs one probe for each listener. Lookups share a survey until it starts, and never afterwards, when it may
 * have passed a listener already: so a thousand connects at once cost a few surveys, and each sees all that was added
 * before it was made.
 */
#include "vi/cm/survey.h"

#include "vi/cm/listener.h"
#include "vi/cm/local.h"

#include <errno.h>
#include <stdlib.h>

#define PROBES_AT_ONCE 128
#define PATIENCE_MS 2000 /* for each answer of a listener */
#define GATHER_MS 10     /* for more lookups to join, while an earlier survey of the host runs */

struct probe {
    struct vd_seat seat;
    struct vd_survey *survey;
    bool first; /* it asks the survey's own addresses, and may be answered by a directory */
    struct vd_addr addr;
    struct vd_channel *channel;
    uint64_t cursor;
    size_t items;
};

struct vd_survey {
    struct vd_node node;
    struct vd_cm *cm;
    struct vd_node seekers;
    struct vd_index wanted; /* the seekers again; one that lists has the empty name */
    bool listing, patient, started;
    struct vd_task starter;
    struct vd_timer gatherer;
    struct vd_cm_packet request;
    struct vd_roll waiting, running;
    size_t probes;
    unsigned silent, refused;
    struct vd_cause cause;
    size_t count;
    struct vd_addr addrs[];
};

static const struct vd_name no_name;

static void advance(struct vd_survey *survey);

static void free_probe(struct probe *probe)
{
    vd_channel_free(probe->channel);
    vd_seat_leave(&probe->seat);
    free(probe);
}

static void free_survey(struct vd_survey *survey)
{
    VD_EACH (node, &survey->waiting.list)
        free_probe(VD_CONTAINER(node, struct probe, seat.node));
    VD_EACH (node, &survey->running.list)
        free_probe(VD_CONTAINER(node, struct probe, seat.node));
    vd_task_cancel(&survey->starter);
    vd_timer_stop(survey->cm->worker, &survey->gatherer);
    vd_list_unlink(&survey->node);
    free(survey);
}

static void dismiss(struct vd_survey *survey, struct vd_seeker *seeker)
{
    seeker->survey = NULL;
    vd_list_unlink(&seeker->node);
    vd_index_remove(&survey->wanted, &seeker->slot);
}

void vd_survey_leave(struct vd_seeker *seeker)
{
    struct vd_survey *survey = seeker->survey;
    if (!survey)
        return;
    dismiss(survey, seeker);
    if (vd_list_empty(&survey->seekers))
        free_survey(survey);
}

static void finish(struct vd_survey *survey)
{
    if (survey->cause.status == 0 && survey->silent + survey->refused > 0)
        vd_cause_set(&survey->cause, 0, " (listeners that did not answer: %u; that have another secret: %u)",
                     survey->silent, survey->refused);
    VD_EACH (node, &survey->seekers) {
        struct vd_seeker *seeker = VD_CONTAINER(node, struct vd_seeker, node);
        dismiss(survey, seeker);
        seeker->finished(seeker, &survey->cause);
    }
    free_survey(survey);
}

static void publish(const struct vd_survey *survey, const struct vd_addr *addr, const struct vd_item *item)
{
    const struct vd_name *name = survey->listing ? &no_name : &item->name;
    for (struct vd_index_slot *slot = vd_index_first(&survey->wanted, name); slot; slot = vd_index_next(slot)) {
        struct vd_seeker *seeker = VD_CONTAINER(slot, struct vd_seeker, slot);
        seeker->found(seeker, addr, item);
    }
}

/* With no @addr, the probe is the first. */
static int add_probe(struct vd_survey *survey, const struct vd_addr *addr, enum vd_link_kind link)
{
    if (survey->probes++ > 2 * (size_t)VD_CM_CROWD_MAX)
        return vd_cause_set(&survey->cause, -ENOBUFS, "there are more than %d listeners to ask", 2 * VD_CM_CROWD_MAX);
    struct probe *probe = calloc(1, sizeof(*probe));
    if (!probe)
        return vd_cause_set(&survey->cause, -ENOMEM, "out of memory");
    probe->survey = survey;
    probe->first = !addr;
    if (addr)
        probe->addr = *addr;
    probe->addr.link = link;
    vd_seat_take(&probe->seat, &survey->waiting);
    return 0;
}

static void end_probe(struct probe *probe)
{
    struct vd_survey *survey = probe->survey;
    free_probe(probe);
    advance(survey);
}

static bool is_shortage(int status)
{
    return status == -EMFILE || status == -ENFILE || status == -ENOMEM || status == -ENOBUFS;
}

/* One listener that has gone, is another user's or keeps another secret does not spoil the rest. */
static void probe_lost(void *owner, const struct vd_cause *cause)
{
    struct probe *probe = owner;
    struct vd_survey *survey = probe->survey;
    probe->channel = NULL;
    if (probe->first || is_shortage(cause->status)) {
        survey->cause = *cause;
    } else if (cause->status == -EKEYREJECTED) {
        survey->refused++;
    } else if (cause->status == -ETIMEDOUT) {
        survey->silent++;
        probe->addr.link = VD_LINK_AUTO;
        if (survey->listing && probe->items == 0)
            publish(survey, &probe->addr, &(struct vd_item){.kind = VD_ITEM_OPEN});
    }
    end_probe(probe);
}

static void await_answer(const struct probe *probe)
{
    const struct vd_survey *survey = probe->survey;
    const uint32_t timeout_ms = survey->cm->worker->timeout_ms;
    if (!survey->patient)
        vd_channel_expire(probe->channel, vd_deadline(probe->first ? timeout_ms : vd_min(PATIENCE_MS, timeout_ms / 2)));
}

static void probe_up(struct vd_channel *channel)
{
    struct probe *probe = channel->owner;
    probe->addr = channel->target;
    struct vd_cm_packet request = probe->survey->request;
    vd_channel_open(channel, &request);
}

static void read_page(struct probe *probe, const struct vd_page *page)
{
    struct vd_addr addr = probe->addr;
    addr.link = addr.any.sa_family == AF_UNIX ? VD_LINK_AUTO : page->link;
    struct vd_item item;
    for (size_t offset = 0; vd_page_next(page, &offset, &item); probe->items++) {
        struct vd_endpoint endpoint;
        if (item.kind != VD_ITEM_ENDPOINT) {
            publish(probe->survey, &addr, &item);
        } else if (probe->first && vd_item_endpoint(&item, &endpoint)) {
            /* A directory gives only ports, so it cannot send us to another host. */
            struct vd_addr member = probe->addr;
            vd_addr_set_port(&member, endpoint.port);
            add_probe(probe->survey, &member, endpoint.link == VD_LINK_RDMA ? VD_LINK_RDMA : VD_LINK_TCP);
        }
    }
}

static void probe_answered(struct vd_channel *channel, const struct vd_cm_packet *packet)
{
    struct probe *probe = channel->owner;
    struct vd_survey *survey = probe->survey;
    const bool more = packet->flags & VD_CM_MORE;
    if (packet->type != VD_PKT_CONN_LIST_REPLY || probe->items > VD_ENTRIES_MAX + 1 ||
        (more && (packet->page.cursor <= probe->cursor || packet->page.len == 0))) {
        struct vd_cause cause;
        vd_cm_unwanted(packet, &cause);
        vd_channel_free(channel);
        probe_lost(probe, &cause);
        return;
    }
    /* On this host every address of a listener is asked, and only the first is to count. */
    const bool repeated = survey->count == 0 && (packet->flags & VD_CM_ALIAS);
    if (!repeated)
        read_page(probe, &packet->page);
    if (repeated || !more) {
        end_probe(probe);
        return;
    }
    struct vd_cm_packet request = survey->request;
    request.query.cursor = probe->cursor = packet->page.cursor;
    vd_channel_send(channel, &request);
    await_answer(probe);
}

static void start_probe(struct probe *probe)
{
    static const struct vd_channel_handler handler = {.up = probe_up, .packet = probe_answered, .lost = probe_lost};
    struct vd_survey *survey = probe->survey;
    const struct vd_dial_plan plan = {
        .addrs = probe->first ? survey->addrs : &probe->addr,
        .count = probe->first ? survey->count : 1,
        .opts.patient = true,
    };
    probe->channel = vd_channel_dial(survey->cm, &plan, &handler, probe);
    if (!probe->channel) {
        vd_cause_set(&survey->cause, -ENOMEM, "out of memory");
        free_probe(probe);
        return;
    }
    vd_seat_take(&probe->seat, &survey->running);
    await_answer(probe);
}

static void advance(struct vd_survey *survey)
{
    VD_EACH (node, &survey->waiting.list) {
        if (survey->running.count >= PROBES_AT_ONCE)
            break;
        start_probe(VD_CONTAINER(node, struct probe, seat.node));
    }
    if (survey->running.count == 0)
        finish(survey);
}

static int add_local_probe(const struct vd_addr *addr, void *arg)
{
    return add_probe(arg, addr, VD_LINK_SHM);
}

static void start(struct vd_task *task)
{
    struct vd_survey *survey = VD_CONTAINER(task, struct vd_survey, starter);
    survey->started = true;
    survey->request.type = VD_PKT_CONN_LIST_REQ;
    const struct vd_seeker *seeker = VD_CONTAINER(survey->seekers.next, struct vd_seeker, node);
    if (seeker->name && seeker->node.next == &survey->seekers) {
        survey->request.flags = VD_CM_FILTER;
        survey->request.query.name = *seeker->name;
    }

    const int status = survey->count > 0 ? add_probe(survey, NULL, VD_LINK_AUTO)
                                         : vd_local_scan(!survey->listing, add_local_probe, survey);
    if (status < 0 && survey->cause.status == 0)
        vd_cause_set(&survey->cause, status, "cannot read /proc/net/unix: %s", strerror(-status));
    advance(survey);
}

static void gathered(struct vd_timer *timer)
{
    start(&VD_CONTAINER(timer, struct vd_survey, gatherer)->starter);
}

static bool same_question(const struct vd_survey *survey, const struct vd_addr *addrs, size_t count,
                          const struct vd_seeker *seeker)
{
    bool same = seeker->name && !survey->listing && survey->patient == seeker->patient && survey->count == count;
    for (size_t i = 0; i < count && same; i++)
        same = vd_addr_same_host(&survey->addrs[i], &addrs[i]) &&
               vd_addr_port(&survey->addrs[i]) == vd_addr_port(&addrs[i]);
    return same;
}

static struct vd_survey *create(struct vd_cm *cm, const struct vd_addr *addrs, size_t count,
                                const struct vd_seeker *seeker)
{
    struct vd_survey *survey = calloc(1, sizeof(*survey) + count * sizeof(*addrs));
    if (!survey)
        return NULL;
    survey->cm = cm;
    survey->listing = !seeker->name;
    survey->patient = seeker->patient;
    survey->count = count;
    for (size_t i = 0; i < count; i++) {
        survey->addrs[i] = addrs[i];
        /* A directory has only TCP, whatever link the connection is to use. */
        if (seeker->name)
            survey->addrs[i].link = VD_LINK_TCP;
    }
    vd_list_init(&survey->seekers);
    vd_roll_init(&survey->waiting);
    vd_roll_init(&survey->running);
    vd_task_init(&survey->starter, start);
    survey->gatherer.fire = gathered;
    vd_list_append(&cm->surveys, &survey->node);
    return survey;
}

int vd_survey_join(struct vd_cm *cm, const struct vd_addr *addrs, size_t count, struct vd_seeker *seeker)
{
    struct vd_survey *survey = NULL;
    VD_EACH (node, &cm->surveys) {
        struct vd_survey *other = VD_CONTAINER(node, struct vd_survey, node);
        if (same_question(other, addrs, count, seeker))
            survey = other;
    }
    if (!survey || survey->started) {
        const bool busy = survey != NULL;
        survey = create(cm, addrs, count, seeker);
        if (!survey)
            return -ENOMEM;
        if (busy)
            vd_timer_start(cm->worker, &survey->gatherer, vd_deadline(GATHER_MS));
        else
            vd_task_queue(cm->worker, &survey->starter);
    }
    if (vd_index_add(&survey->wanted, seeker->name ? seeker->name : &no_name, &seeker->slot) < 0) {
        if (vd_list_empty(&survey->seekers))
            free_survey(survey);
        return -ENOMEM;
    }
    seeker->survey = survey;
    vd_list_append(&survey->seekers, &seeker->node);
    return 0;
}
