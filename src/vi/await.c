/* SPDX-License-Identifier: BSD-2-Clause */
/* Waiting for one kind of completion. */
#include "vi/conn.h"

#include <errno.h>

/* A connection that has ended knows the cause better than the status does. */
static bool explain(struct vd_worker *worker, const struct vd_completion *done)
{
    vd_worker_enter(worker);
    const bool ended = done->conn && done->conn->state == VD_CONN_ENDED;
    vd_worker_fail(worker, done->status, "%s", ended ? done->conn->setup.error : vd_strerror(done->status));
    vd_worker_leave(worker);
    return ended;
}

/* Releases what only the taker of @done could. */
static void drop(const struct vd_completion *done)
{
    if (done->op == VD_OP_REQUEST)
        vd_reject(done->conn, NULL, 0);
    else if (done->op == VD_OP_MAP && done->status == 0)
        vd_unmap(done->buf, done->len);
}

static int give_up(struct vd_worker *worker, bool expired)
{
    vd_worker_enter(worker);
    const int status = expired ? vd_worker_fail(worker, -EAGAIN, "the completion did not come in time")
                               : vd_worker_fail(worker, -EINTR, "a wake or a signal ended the wait");
    vd_worker_leave(worker);
    return status;
}

int vd_await(struct vd_worker *worker, unsigned op, struct vd_completion *out, int timeout_ms)
{
    const uint64_t deadline = vd_deadline(timeout_ms);
    struct vd_completion done = {0};
    int explained = 0; /* a failed connect comes before the receives that it fails, which name no connection */
    for (;;) {
        if (vd_wait(worker, &done, 1, timeout_ms) == 0)
            return give_up(worker, vd_now() >= deadline);
        if (done.status != 0 && (done.conn || done.status != explained) && explain(worker, &done))
            explained = done.status;
        if (done.op == op)
            break;
        drop(&done);
        if (deadline == VD_NEVER)
            continue;
        const uint64_t now = vd_now();
        timeout_ms = (int)((deadline - vd_min(now, deadline) + VD_NS_PER_MS - 1) / VD_NS_PER_MS);
    }
    if (out)
        *out = done;
    else
        drop(&done);
    return done.status;
}
