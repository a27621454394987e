/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The far end of benchmarks and pings, for many clients that it does not trust.
 *
 * Whatever a client sends finds a receive, and one that strays from its plan is dropped, so nothing piles up here.
 */
#include "bench/server.h"

#include "bench/plan.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>

struct session {
    struct vd_conn *conn;
    struct bench_plan plan; /* with the client's region */
    struct bench_memory memory;
    uint64_t arrived, wrong, syncs;
    uint64_t sync_wire, sync_count;
    bool reply_owed, reply_under_way, answer_owed, ended;
    uint64_t activity_seen, activity_seen_ns;
    LIST_ENTRY(session) entry;
};

struct server {
    struct cli_net *net;
    bool log_clients;
    uint64_t memory_left;
    uint32_t clients;
    LIST_HEAD(, session) sessions;
};

static void end_session(struct session *session)
{
    if (!session->ended)
        vd_abort(session->conn);
    session->ended = true;
}

static bool has_messages(const struct bench_plan *plan)
{
    return plan->op == BENCH_SEND || plan->op == BENCH_TAGGED;
}

static int post_receive(struct session *session, uint64_t number)
{
    uint8_t *buf = bench_slot(&session->memory, number);

    if (session->plan.op == BENCH_TAGGED)
        return vd_recv_tagged(session->conn, buf, session->plan.size, BENCH_TAG, UINT64_MAX, session);
    return vd_recv(session->conn, buf, session->plan.size, session);
}

/* Sends what is owed, as far as the connection takes it. */
static int settle(struct session *session)
{
    const struct bench_plan *plan = &session->plan;
    int status = 0;

    if (session->reply_owed && !session->reply_under_way) {
        const uint64_t number = session->arrived - 1;
        if (plan->verify)
            bench_fill(session->memory.out, plan->size, ~number);
        status = bench_send_turn(session->conn, plan, session->memory.out, bench_slot_offset(&session->memory, number),
                                 session);
        session->reply_owed = status != 0;
        session->reply_under_way = status == 0;
    }
    if (status == 0 && session->answer_owed && session->arrived >= session->sync_count) {
        status = bench_send_control(session->conn, plan, session->wrong);
        session->answer_owed = status != 0;
    }
    return status == -EAGAIN ? 0 : status;
}

static void check_next(struct session *session)
{
    const uint64_t number = session->arrived;

    session->wrong += !bench_check(bench_slot(&session->memory, number), session->plan.size, number);
}

static inline int on_data(struct session *session, const struct vd_completion *done)
{
    if (done->len != session->plan.size || session->reply_owed)
        return -EPROTO;
    if (session->plan.verify)
        check_next(session);
    session->arrived++;
    session->reply_owed = session->plan.test == BENCH_LAT;
    return session->reply_owed || session->answer_owed ? settle(session) : 0;
}

static int on_sync(struct session *session, const struct vd_completion *done)
{
    const struct bench_plan *plan = &session->plan;

    if (done->len != sizeof(session->sync_wire) || session->answer_owed)
        return -EPROTO;
    session->sync_count = le64toh(session->sync_wire);
    session->answer_owed = true;
    session->syncs++;
    /* Plain puts yield no completion here, but a message cannot overtake them. */
    if (plan->op == BENCH_PUT && plan->verify && plan->test != BENCH_LAT) {
        if (session->sync_count - session->arrived > bench_depth(plan))
            return -EPROTO;
        for (; session->arrived != session->sync_count; session->arrived++)
            check_next(session);
    }
    if (!has_messages(plan))
        session->arrived = session->sync_count;
    const int status = bench_recv_control(session->conn, plan, &session->sync_wire, session);
    return status != 0 ? status : settle(session);
}

static inline int on_message(struct session *session, const struct vd_completion *done)
{
    if (!(done->flags & VD_TAGGED) == (session->plan.op == BENCH_TAGGED))
        return on_sync(session, done);
    if (!has_messages(&session->plan))
        return -EPROTO;
    const int status = on_data(session, done);
    return status != 0 ? status : post_receive(session, session->arrived - 1);
}

static int on_completion(struct session *session, const struct vd_completion *done)
{
    if (done->status != 0)
        return done->status;
    if (done->op == VD_OP_RECV)
        return on_message(session, done);
    switch (done->op) {
    case VD_OP_PUT_ARRIVED:
        return on_data(session, done);
    case VD_OP_SEND:
    case VD_OP_PUT:
        session->reply_under_way = false;
        return settle(session);
    case VD_OP_READY:
        return settle(session);
    case VD_OP_DISCONNECT:
        return -ESHUTDOWN;
    default:
        return 0;
    }
}

static uint64_t memory_charged(const struct bench_plan *plan)
{
    const uint64_t needed = bench_memory_needed(plan);

    return needed > BENCH_SMALL_SESSION ? needed : 0;
}

static void free_session(struct server *server, struct session *session)
{
    server->memory_left += memory_charged(&session->plan);
    server->clients--;
    LIST_REMOVE(session, entry);
    bench_memory_close(&session->memory);
    free(session);
}

/* Called when a client finds no room, so that those who only sit on theirs cannot keep it for ever. */
static void drop_idle_sessions(struct server *server)
{
    const uint64_t now = cli_now_ns();

    for (struct session *session = LIST_FIRST(&server->sessions); session; session = LIST_NEXT(session, entry)) {
        const uint64_t activity = session->arrived + session->syncs;
        if (activity != session->activity_seen) {
            session->activity_seen = activity;
            session->activity_seen_ns = now;
        } else if (now - session->activity_seen_ns > server->net->timeout_ms * UINT64_C(1000000)) {
            end_session(session);
        }
    }
}

static int accept_session(struct session *session)
{
    static const unsigned rights[] = {[BENCH_PUT] = VD_REMOTE_WRITE, [BENCH_GET] = VD_REMOTE_READ};
    struct bench_plan ours = session->plan;
    uint8_t reply[BENCH_PLAN_LEN];
    const int status = bench_memory_open(&session->memory, &ours, rights[ours.op]);

    if (status != 0)
        return status;
    for (uint32_t i = 0; ours.op == BENCH_GET && i <= session->memory.slot_mask; i++)
        bench_fill(bench_slot(&session->memory, i), ours.size, i);
    bench_plan_encode(&ours, reply);
    const struct vd_conn_opts opts = {
        .size = sizeof(opts), .context = session, .private_data = reply, .private_len = sizeof(reply)};
    return vd_accept(session->conn, &opts);
}

static void start_session(struct server *server, struct vd_conn *conn, const struct bench_plan *plan)
{
    struct session *session = malloc(sizeof(*session));

    if (!session) {
        cli_reject(conn, "the server is out of memory");
        return;
    }
    *session = (struct session){.conn = conn, .plan = *plan, .activity_seen_ns = cli_now_ns()};
    LIST_INSERT_HEAD(&server->sessions, session, entry);
    server->memory_left -= memory_charged(plan);
    server->clients++;
    int status = accept_session(session);
    if (status != 0) {
        cli_reject(conn, "the server cannot set the test up: %s", vd_strerror(status));
        free_session(server, session);
        return;
    }
    status = bench_recv_control(conn, plan, &session->sync_wire, session);
    for (uint32_t i = 0; status == 0 && i < (has_messages(plan) ? bench_depth(plan) : 1); i++)
        status = post_receive(session, i);
    if (status != 0)
        end_session(session);
}

static void on_request(struct server *server, struct vd_conn *conn)
{
    const struct vd_conn_info info = cli_conn_info(conn);
    struct bench_plan plan;

    if (!bench_plan_decode(info.private_data, info.private_len, &plan)) {
        cli_reject(conn, "this is 'viaduct serve', which answers only 'viaduct bench' and 'viaduct ping'");
    } else if (server->clients == BENCH_CLIENTS_MAX) {
        cli_reject(conn, "the server already has %d clients", BENCH_CLIENTS_MAX);
        drop_idle_sessions(server);
    } else if (memory_charged(&plan) > server->memory_left) {
        cli_reject(conn, "the test needs %s of buffers, and the server's --max-memory leaves %s",
                   cli_bytes_text(memory_charged(&plan)).text, cli_bytes_text(server->memory_left).text);
        drop_idle_sessions(server);
    } else {
        if (server->log_clients)
            cli_note("client %s over %s", cli_address_text(info.peer_addr).text, vd_link_name(info.link));
        start_session(server, conn, &plan);
    }
}

void bench_serve(struct cli_net *net, uint64_t max_memory, bool log_clients)
{
    struct server server = {.net = net, .log_clients = log_clients, .memory_left = max_memory};
    struct vd_completion batch[BENCH_BATCH];

    while (!cli_stop_signal) {
        const int count = vd_wait(net->worker, batch, BENCH_BATCH, VD_FOREVER);
        for (const struct vd_completion *done = batch; done < batch + count; done++) {
            struct session *session = done->context;
            if (done->op == VD_OP_REQUEST)
                on_request(&server, done->conn);
            else if (session && done->op == VD_OP_CLOSE)
                free_session(&server, session);
            else if (session && !session->ended && on_completion(session, done) != 0)
                end_session(session);
        }
    }
    for (struct session *session = LIST_FIRST(&server.sessions); session; session = LIST_NEXT(session, entry))
        end_session(session);
    cli_net_close(net);
    for (struct session *next, *session = LIST_FIRST(&server.sessions); session; session = next) {
        next = LIST_NEXT(session, entry);
        free_session(&server, session);
    }
}
