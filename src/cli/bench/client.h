/* SPDX-License-Identifier: BSD-2-Clause */
/* The measuring end of a benchmark. Calls return an enum cli_exit, and one that fails has printed the cause. */
#ifndef CLI_BENCH_CLIENT_H
#define CLI_BENCH_CLIENT_H

#include "bench/plan.h"
#include "bench/samples.h"

struct bench_client {
    struct vd_worker *worker;
    struct vd_conn *conn;
    struct bench_plan plan; /* with the server's region */
    struct bench_memory memory;
    uint32_t patience_ms;
    uint64_t posted, completed, replies; /* data operations since the start */
    uint64_t answer;                     /* to the last sync */
    bool answered;
};

int bench_client_open(struct bench_client *client, struct cli_net *net, const char *address,
                      const struct bench_plan *plan);
void bench_client_close(struct bench_client *client);

/* Makes @count round trips, one after another, and adds the time of each to @samples. */
int bench_round_trips(struct bench_client *client, uint64_t count, struct bench_samples *samples);

/* Moves @count messages as fast as they go, and returns once the receiving end has them all. */
int bench_stream(struct bench_client *client, uint64_t count);

/* Waits for @ns, or for a signal to stop, while watching the connection. */
int bench_pause(struct bench_client *client, uint64_t ns);

#endif
