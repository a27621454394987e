/* SPDX-License-Identifier: BSD-2-Clause */
/* Waiting costs nothing, loses no wake-up, and behaves when processes share a core. */
#include "faults.h"

#include <sched.h>
#include <sys/epoll.h>

#define IDLE_MS 2000
#define PAUSE_MAX_NS 120000 /* well past the point where a waiter stops spinning and sleeps */
#define LAPS 500

/* Waits for one completion, in the blocking call or else on @epoll_fd. Returns false after the time-out. */
static bool wait_by(struct vd_worker *worker, int epoll_fd, struct vd_completion *done, int timeout_ms)
{
    if (epoll_fd < 0)
        return vd_wait(worker, done, 1, timeout_ms) == 1;
    for (const int64_t deadline = clock_ms() + timeout_ms; vd_poll(worker, done, 1) == 0;) {
        const int64_t left = deadline - clock_ms();
        if (left <= 0 || (vd_worker_arm(worker) == 0 && epoll_wait(epoll_fd, &(struct epoll_event){0}, 1, left) == 0))
            return false;
    }
    return true;
}

static int own_epoll(struct vd_worker *worker)
{
    const int fd = epoll_create1(EPOLL_CLOEXEC);
    assert_sys(epoll_ctl(fd, EPOLL_CTL_ADD, vd_worker_fd(worker), &(struct epoll_event){.events = EPOLLIN}));
    return fd;
}

/* The server waits in the blocking call, and the client in epoll. */
static void sit_idle(struct side *s, void *unused)
{
    (void)unused;
    static uint8_t buf[2][TRAFFIC_MAX];
    const int epoll_fd = s->listener ? -1 : own_epoll(s->worker);
    assert_status(vd_recv(s->conn, buf[0], TRAFFIC_MAX, NULL), 0);
    assert_status(vd_recv(s->conn, NULL, 0, NULL), 0);
    assert_status(vd_send(s->conn, buf[1], TRAFFIC_MAX, NULL), 0);
    side_expect(s, VD_OP_RECV, 0);
    side_expect(s, VD_OP_SEND, 0);
    side_barrier(s);
    const int64_t begin_ns = clock_ns();
    const int64_t used_ns = cpu_time_ns();
    assert_false(wait_by(s->worker, epoll_fd, &(struct vd_completion){0}, IDLE_MS));
    const double share = 100.0 * (double)(cpu_time_ns() - used_ns) / (double)(clock_ns() - begin_ns);
    figure("%.3f%% of a core in %s; promise: under 1%%", share, s->listener ? "vd_wait" : "epoll");
    assert_that(share < 1 && clock_ns() - begin_ns >= (IDLE_MS - 1) * INT64_C(1000000));
}

static void an_idle_worker_uses_no_processor(const char *address)
{
    pair_run(&(struct pair_opts){.address = address}, sit_idle, sit_idle);
}

static void nor_does_one_with_automatic_progress(const char *address)
{
    const struct vd_worker_opts opts = {sizeof(opts), .flags = VD_WORKER_AUTO};
    pair_run(&(struct pair_opts){address, .worker = &opts}, sit_idle, sit_idle);
}

const struct fault idle_faults[] = {
    ON_BOTH_LINKS(an_idle_worker_uses_no_processor),
    ON_BOTH_LINKS(nor_does_one_with_automatic_progress),
    {0},
};

static void inject(struct side *s, struct vd_conn *conn, uint64_t word)
{
    side_post(s, vd_sendmsg(conn, &(struct vd_send_args){&(struct iovec){&word, sizeof(word)}, 1, .flags = VD_INJECT}));
}

static uint64_t await_word(struct side *s, int epoll_fd)
{
    uint64_t word;
    struct vd_completion done;
    assert_status(vd_recv(s->conn, &word, sizeof(word), NULL), 0);
    const int64_t begin = clock_ms();
    if (!wait_by(s->worker, epoll_fd, &done, patience_ms()) || clock_ms() - begin >= patience_ms())
        fail_because("a wake-up was lost");
    assert_that(done.op == VD_OP_RECV && done.status == 0);
    return word;
}

struct rally {
    size_t count;
    bool by_epoll;
};

static void rally(struct side *s, void *arg)
{
    const struct rally *rally = arg;
    const bool is_server = s->listener != NULL;
    const int epoll_fd = rally->by_epoll ? own_epoll(s->worker) : -1;
    uint64_t rng = seed_default() + is_server;
    for (uint64_t i = 0; i < rally->count; i++) {
        if (is_server)
            assert_int_equal(await_word(s, epoll_fd), i);
        /* Spells with and without pauses, since a waiter may adapt to how often it sleeps. */
        const uint64_t most = i / 256 % 4 == 0 ? PAUSE_MAX_NS : i / 256 % 4 == 1 ? PAUSE_MAX_NS / 4 : 2000;
        for (const int64_t until = clock_ns() + (int64_t)rng_below(&rng, most); clock_ns() < until;)
            continue;
        inject(s, s->conn, i);
        if (!is_server)
            assert_int_equal(await_word(s, epoll_fd), i);
    }
}

static void run_rally(const char *address, bool by_epoll, uint32_t flags)
{
    const struct vd_worker_opts opts = {sizeof(opts), .flags = flags};
    struct rally arg = {full_run() ? 1000000 : 10000, by_epoll};
    pair_run(&(struct pair_opts){address, &opts, .arg = &arg}, rally, rally);
    figure("%zu ping-pongs lost no wake-up", arg.count);
}

static void the_blocking_call_loses_no_wake_up(const char *address)
{
    run_rally(address, false, 0);
}

static void epoll_loses_no_wake_up(const char *address)
{
    run_rally(address, true, 0);
}

static void automatic_progress_loses_no_wake_up(const char *address)
{
    run_rally(address, false, VD_WORKER_AUTO);
}

/* ---- A token passed round a ring of processes on one core ---- */

/* Tells the parent its address, hears that of the next process, and connects to it. */
static void pass_the_token(struct peer *parent, void *address)
{
    struct side s = {.peer = *parent};
    struct vd_conn *next;
    bool first;
    int64_t laps[LAPS];
    assert_status(vd_worker_create(NULL, &s.worker), 0);
    side_listen(&s, address, NULL);
    side_learn_address(&s);
    assert_status(vd_connect(s.worker, s.address, NULL, &next), 0);
    s.conn = side_expect(&s, VD_OP_REQUEST, 0).conn;
    assert_status(vd_accept(s.conn, NULL), 0);
    side_expect(&s, VD_OP_CONNECT, 0);
    side_expect(&s, VD_OP_CONNECT, 0);
    side_hear(&s, &first, sizeof(first));

    const int64_t used_ns = cpu_time_ns();
    for (uint64_t lap = 0; lap < LAPS; lap++) {
        laps[lap] = -clock_ns();
        if (first)
            inject(&s, next, lap);
        assert_int_equal(await_word(&s, -1), lap);
        if (!first)
            inject(&s, next, lap);
        laps[lap] += clock_ns();
    }
    const int64_t costs[] = {(cpu_time_ns() - used_ns) / LAPS, sort_for_median(laps, LAPS)};
    peer_tell(parent, costs, sizeof(costs));
    side_hear(&s, &first, sizeof(first));
    side_destroy(&s);
}

static void share_a_core(const char *address, size_t count)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_sys(sched_setaffinity(0, sizeof(one), &one));
    struct peer ring[8];
    for (size_t i = 0; i < count; i++)
        ring[i] = peer_start(pass_the_token, (void *)address);
    char addresses[8][VD_ADDR_TEXT_MAX];
    for (size_t i = 0; i < count; i++)
        peer_hear(&ring[i], addresses[i], VD_ADDR_TEXT_MAX);
    for (size_t i = 0; i < count; i++) {
        peer_tell(&ring[i], addresses[(i + 1) % count], VD_ADDR_TEXT_MAX);
        peer_tell(&ring[i], &(bool){i == 0}, sizeof(bool));
    }
    int64_t costs[2];
    double used_us = 0;
    for (size_t i = 0; i < count; i++) {
        peer_hear(&ring[i], costs, sizeof(costs));
        used_us += (double)costs[0] / 1e3 / (double)count;
    }
    figure("a hop took %.1f us (median) and %.1f us of processor time; promise: tens of microseconds",
           (double)costs[1] / 1e3 / (double)count, used_us);
    assert_that(used_us < 500); /* a waiter that spun out its time slice would use milliseconds */
    for (size_t i = 0; i < count; i++)
        peer_tell(&ring[i], &(bool){false}, sizeof(bool));
    for (size_t i = 0; i < count; i++)
        peer_join(&ring[i]);
}

static void two_processes_on_one_core_hop_quickly(const char *address)
{
    share_a_core(address, 2);
}

static void eight_processes_on_one_core_hop_quickly(const char *address)
{
    share_a_core(address, 8);
}

const struct fault wake_faults[] = {
    ON_BOTH_LINKS(the_blocking_call_loses_no_wake_up),      ON_BOTH_LINKS(epoll_loses_no_wake_up),
    ON_BOTH_LINKS(automatic_progress_loses_no_wake_up),     ON_BOTH_LINKS(two_processes_on_one_core_hop_quickly),
    ON_BOTH_LINKS(eight_processes_on_one_core_hop_quickly), {0},
};
