/* SPDX-License-Identifier: BSD-2-Clause */
/* Viaduct's own API: tagged sends and receives on a default worker. */
#include "connect.h"
#include "harness.h"

#include <errno.h>
#include <stdlib.h>

static struct harness_options chosen;
static struct endpoint self;
static struct vd_conn *conn;

const char *backend_version(void)
{
    return vd_version();
}

void backend_open(const struct harness_options *options)
{
    chosen = *options;
    endpoint_open(&self, chosen.side, chosen.tcp);
    for (long i = 0; i <= chosen.idle; i++)
        conn = endpoint_connect(&self);
}

void backend_close(void)
{
    vd_worker_destroy(self.worker);
}

void *backend_alloc(size_t len)
{
    void *block;

    if (!chosen.shared)
        return harness_malloc(len);
    must(vd_alloc(len, &block), "vd_alloc");
    return block;
}

void backend_free(void *block)
{
    if (chosen.shared)
        vd_free(block);
    else
        free(block);
}

static bool posted(int status, const char *what)
{
    if (status != 0 && status != -EAGAIN)
        must(status, what);
    return status == 0;
}

bool backend_send(void *buf, size_t len)
{
    if (!chosen.inject || len > VD_INJECT_MAX)
        return posted(vd_send_tagged(conn, buf, len, HARNESS_TAG, NULL), "vd_send_tagged");
    const bool sent = posted(vd_inject_tagged(conn, buf, len, HARNESS_TAG), "vd_inject_tagged");
    harness_sent += sent;
    return sent;
}

bool backend_recv(void *buf, size_t len)
{
    return posted(vd_recv_tagged(conn, buf, len, HARNESS_TAG, 0, NULL), "vd_recv_tagged");
}

void backend_progress(void)
{
    static struct vd_completion done[HARNESS_BATCH];
    const int count = vd_poll(self.worker, done, HARNESS_BATCH);
    uint64_t sent = 0;
    uint64_t received = 0;

    for (int i = 0; i < count; i++) {
        if (done[i].status != 0)
            must(done[i].status, "an operation failed");
        sent += done[i].op == VD_OP_SEND;
        received += done[i].op == VD_OP_RECV;
    }
    harness_sent += sent;
    harness_received += received;
}
