/* SPDX-License-Identifier: BSD-2-Clause */
/* Posted descriptors whose memory is deregistered or changes its tag: neither we nor the engine may touch it again. */
#include "descriptor.h"

/* Lets go of what @work may no longer touch. Returns whether there was any. */
static bool work_recheck(struct vi *vi, struct work *work)
{
    bool lost = work->data && !region_admits(work->data, vi->ptag);
    if (work->home && !region_admits(work->home, vi->ptag)) {
        work->home->posted--;
        work->home = NULL;
        lost = true;
    }
    struct iovec iov[MAX_SEGMENTS];
    struct pieces pieces = {.iov = iov};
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
