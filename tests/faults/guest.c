/* SPDX-License-Identifier: BSD-2-Clause */
/* The library leaves its process's signals alone, and behaves across fork() and exec(). */
#include "faults.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/time.h>
#include <sys/wait.h>

#define FD_MAX 256

static void signals_are_left_alone_even_by_automatic_progress(const char *address)
{
    struct hub hub = {.seed = seed_default(), .max_len = TRAFFIC_MAX, .worker_opts.flags = VD_WORKER_AUTO};
    struct sigaction before[NSIG] = {0};
    sigset_t masks[2];
    for (int i = 1; i < NSIG; i++)
        sigaction(i, NULL, &before[i]);
    pthread_sigmask(SIG_SETMASK, NULL, &masks[0]);
    char text[VD_ADDR_TEXT_MAX];
    struct peer server = peer_start(serve_traffic, (void *)address);
    peer_hear(&server, text, sizeof(text));
    hub_start(&hub);
    struct flow *flow = hub_connect(&hub, text);
    hub_exercise(&hub, flow, 200);

    pthread_sigmask(SIG_SETMASK, NULL, &masks[1]);
    for (int i = 1; i < NSIG; i++) {
        struct sigaction now = {0};
        sigaction(i, NULL, &now);
        assert_that(now.sa_handler == before[i].sa_handler && sigismember(&masks[0], i) == sigismember(&masks[1], i));
    }
    /* If the library's thread took this signal, which the program waits for, it would end the process. */
    sigemptyset(&masks[1]);
    sigaddset(&masks[1], SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &masks[1], NULL);
    kill(getpid(), SIGUSR1);
    hub_exercise(&hub, flow, 200);
    assert_int_equal(sigtimedwait(&masks[1], NULL, &(struct timespec){0}), SIGUSR1);
    bystander_finish(&hub, &server, flow);
    hub_destroy(&hub);
}

static volatile sig_atomic_t signal_count;

static void count_signal(int signal)
{
    (void)signal;
    signal_count++;
}

static void fall_asleep(struct side *s, void *unused)
{
    (void)unused;
    peer_tell(&s->peer, "", 1);
    side_next(s, 0);
}

static void write_to_the_dead(struct side *s, void *unused)
{
    (void)unused;
    static uint8_t data[TRAFFIC_MAX];
    signal(SIGPIPE, count_signal);
    side_hear(s, data, 1);
    sleep_ms(20);
    peer_kill(&s->peer);
    for (size_t len = 1; len < TRAFFIC_MAX; len *= 4, sleep_ms(1)) {
        vd_sendmsg(s->conn, &(struct vd_send_args){&(struct iovec){data, 1}, 1, .flags = VD_INJECT});
        vd_put(s->conn, data, len, 0, 1, NULL);
    }
    side_expect(s, VD_OP_DISCONNECT, -ECONNRESET);
    side_close(s, s->conn);
    assert_int_equal(signal_count, 0);
}

static void writing_to_a_dead_peer_raises_no_sigpipe(const char *address)
{
    pair_run(&(struct pair_opts){.address = address}, fall_asleep, write_to_the_dead);
}

static void a_storm_of_signals_disturbs_nothing(const char *address)
{
    struct hub hub = {.seed = seed_default(), .max_len = TRAFFIC_MAX};
    struct peer server;
    const struct timeval often = {0, 200};
    assert_sys(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL));
    assert_sys(setitimer(ITIMER_REAL, &(struct itimerval){often, often}, NULL));
    hub_start(&hub);
    struct flow *flow = join_traffic(&hub, &server, address);
    hub_until(&hub, signal_count > 500);
    bystander_finish(&hub, &server, flow);
    hub_destroy(&hub);
    assert_sys(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}

static void every_descriptor_closes_on_exec_and_with_its_worker(const char *address)
{
    struct hub hub = {.seed = seed_default(), .max_len = TRAFFIC_MAX, .mappable = true};
    bool was_open[FD_MAX];
    for (int fd = 0; fd < FD_MAX; fd++)
        was_open[fd] = fcntl(fd, F_GETFD) >= 0;
    const int descriptors = count_descriptors();
    hub_start(&hub);
    hub_listen(&hub, address, NULL);
    const struct flow *flow = hub_connect(&hub, hub.address);
    for (; flow->completed < 200; hub_step(&hub, 1)) {
        assert_status(flow->status, 0);
        for (int fd = 0; fd < FD_MAX; fd++)
            assert_that(was_open[fd] || fcntl(fd, F_GETFD) != 0);
    }
    assert_in_range(count_descriptors(), descriptors + 3, FD_MAX / 2);
    hub_destroy(&hub);
    assert_int_equal(count_descriptors(), descriptors);
    assert_int_equal(count_mappings("memfd:"), 0);
}

static void use_own_worker(struct peer *parent, void *address)
{
    (void)parent;
    struct hub hub = {.seed = 3, .max_len = TRAFFIC_MAX, .mappable = true};
    hub_start(&hub);
    hub_exercise(&hub, hub_connect(&hub, address), 200);
    hub_destroy(&hub);
}

static void a_fork_leaves_the_parent_unharmed_and_the_child_free_to_start_anew(const char *address)
{
    struct hub hub = {.seed = seed_default(), .max_len = TRAFFIC_MAX, .mappable = true};
    struct peer server;
    hub_start(&hub);
    struct flow *flow = join_traffic(&hub, &server, address);
    hub_listen(&hub, address, NULL);
    for (int i = 0; i < 3; i++) {
        run_shell("true");
        struct peer child = peer_start(use_own_worker, hub.address);
        hub_serve(&hub, &child);
        peer_join(&child);
    }
    bystander_finish(&hub, &server, flow);
    hub_destroy(&hub);
}

static void leave_an_orphan(struct side *s, void *unused)
{
    (void)unused;
    char word = 0;
    const pid_t child = fork();
    assert_sys(child);
    if (child == 0) {
        /* It lives until the test lets go of the channel. */
        _exit(write(s->peer.fd, &word, 1) != 1 || read(s->peer.fd, &word, 1) != 0);
    }
    pause();
}

static void kill_the_parent(struct side *s, void *unused)
{
    (void)unused;
    char word;
    struct vd_listener *listener;
    side_hear(s, &word, 1);
    const int channel = dup(s->peer.fd);
    const int64_t begin = clock_ms();
    peer_kill(&s->peer);
    side_expect(s, VD_OP_DISCONNECT, -ECONNRESET);
    assert_in_range(clock_ms() - begin, 0, 3000);
    assert_status(vd_listen(s->worker, s->address, NULL, &listener), 0);
    assert_that(recv(channel, &word, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN); /* the orphan is alive */
    close(channel);
}

static void a_surviving_child_hides_neither_its_parents_death_nor_its_address(const char *address)
{
    pair_run(&(struct pair_opts){.address = address}, leave_an_orphan, kill_the_parent);
}

const struct fault guest_faults[] = {
    ON_BOTH_LINKS(signals_are_left_alone_even_by_automatic_progress),
    ON_BOTH_LINKS(writing_to_a_dead_peer_raises_no_sigpipe),
    ON_BOTH_LINKS(a_storm_of_signals_disturbs_nothing),
    ON_BOTH_LINKS(every_descriptor_closes_on_exec_and_with_its_worker),
    ON_BOTH_LINKS(a_fork_leaves_the_parent_unharmed_and_the_child_free_to_start_anew),
    ON_BOTH_LINKS(a_surviving_child_hides_neither_its_parents_death_nor_its_address),
    {0},
};
