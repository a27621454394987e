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

int vd_await(struct vd_worker *worker, enum vd_op op, struct vd_completion *out, int timeout_ms)
{
    const uint64_t deadline = vd_deadline(timeout_ms);
    struct vd_completion done = {0};
    int explained = 0; /* a failed connect comes before the receives that it fails, which name no connection */
    for (;;) {
        const int count = vd_wait(worker, &done, 1, timeout_ms);
        if (count == 1 && done.status != 0 && (done.conn || done.status != explained) && explain(worker, &done))
            explained = done.status;
        if (count == 1 && done.op == op)
            break;
        if (deadline == VD_NEVER)
            continue;
        const uint64_t now = vd_now();
        if (count == 0 && now >= deadline) {
            explain(worker, &(struct vd_completion){.status = -ETIMEDOUT});
            return -ETIMEDOUT;
        }
        timeout_ms = (int)((deadline - vd_min(now, deadline) + VD_NS_PER_MS - 1) / VD_NS_PER_MS);
    }
    if (out)
        *out = done;
    return done.status;
}
