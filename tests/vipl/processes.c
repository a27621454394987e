/* SPDX-License-Identifier: BSD-2-Clause */
/* Processes that die, exit, fork, idle and share one host address. */
#include "ends.h"

#include <unistd.h>

static void kill_server(struct end *end)
{
    peer_kill(end->peer);
    end->peer = NULL;
}

static void a_killed_peer_flushes_both_queues(struct end *end)
{
    post_recv(end, recv_desc(end, TEST_MTU));
    connect_ends(end);
    peer_barrier(end->peer);
    if (end->server)
        pause();
    peer_stop(end->peer);
    post_send(end, recv_desc(end, TEST_MTU));
    kill_server(end);
    expect_send(end, FLUSHED);
    expect_recv(end, FLUSHED);
    expect_broken(end);
    ok(VipDisconnect(end->vi));
    ok(VipDestroyVi(end->vi));
}

static void leave_without_closing(struct peer *parent, void *arg)
{
    const struct end *first = arg;
    static struct end end;
    end = (struct end){.server = true, .test_id = first->test_id, .peer = parent};
    end_open(&end, "VINIC", RD);
    connect_ends(&end);
    peer_barrier(parent);
    for (int i = 0; i < 100; i++)
        post_send(&end, send_desc(&end, 4000, i));
    for (int i = 0; i < 100; i++)
        expect_send(&end, 0);
    exit(0);
}

static void sends_that_completed_survive_an_exit(struct end *end)
{
    struct peer child = peer_start(leave_without_closing, end);
    for (int i = 0; i < 100; i++)
        post_recv(end, recv_desc(end, 4000));
    connect_ends(end);
    peer_barrier(&child);
    for (int i = 0; i < 100; i++)
        assert_pattern(data_of(expect_recv(end, 0)), 4000, i);
    expect_broken(end);
    peer_join(&child);
}

static void use_a_nic_of_its_own(struct peer *parent, void *arg)
{
    (void)parent;
    struct end *inherited = arg;
    assert_vip(VipPostSend(inherited->vi, send_desc(inherited, 8, 1), inherited->key), VIP_INVALID_PARAMETER);
    assert_vip(VipDisconnect(inherited->vi), VIP_INVALID_PARAMETER);
    assert_vip(VipCloseNic(inherited->nic), VIP_INVALID_PARAMETER);
    struct end end = {.test_id = inherited->test_id};
    end_open(&end, "VINIC", RD);
    ok(request(&end, end.vi, ADDRESS(&end, 9), patience_ms()));
    end_close(&end);
}

static void a_child_cannot_disturb_its_parent_but_can_connect_to_it(struct end *end)
{
    connect_ends(end);
    if (!end->server) {
        struct peer child = peer_start(use_a_nic_of_its_own, end);
        VIP_VI_HANDLE vi = new_vi(end, NULL, NULL);
        ok(VipConnectAccept(await_client(end, 9), vi));
        peer_join(&child);
        assert_ptr_equal(expect_error(end, VIP_ERROR_CONN_LOST).ViHandle, vi);
    }
    assert_connection_works(end);
}

static void a_surviving_child_does_not_hide_a_death(struct end *end)
{
    connect_ends(end);
    if (end->server) {
        const pid_t child = fork();
        assert_sys(child);
        if (child == 0) /* until the client closes the channel */
            _exit(read(end->peer->fd, &(char){0}, 1) != 0);
        peer_tell(end->peer, "", 1);
        pause();
    }
    char byte;
    peer_hear(end->peer, &byte, 1);
    const int channel = dup(end->peer->fd);
    kill_server(end);
    expect_broken(end);
    close(channel);
}

static void wait_for_one_client(struct peer *parent, void *arg)
{
    struct end end = {.test_id = *(pid_t *)arg};
    end_open(&end, "VINIC", RD);
    post_recv(&end, recv_desc(&end, 8));
    ok(VipConnectAccept(await_client(&end, SERVER_NUMBER), end.vi));
    peer_tell(parent, data_of(expect_recv(&end, 0)), 1);
    expect_broken(&end);
    end_close(&end);
}

static void each_request_goes_to_one_of_the_processes_that_wait(struct end *end)
{
    struct peer servers[3];
    for (size_t i = 0; i < COUNT_OF(servers); i++)
        servers[i] = peer_start(wait_for_one_client, &end->test_id);
    for (size_t i = 0; i < COUNT_OF(servers); i++) {
        connect_ends(end);
        VIP_DESCRIPTOR *desc = recv_desc(end, 1);
        *(uint8_t *)data_of(desc) = (uint8_t)(1U << i);
        post_send(end, desc);
        expect_send(end, 0);
        ok(VipDisconnect(end->vi));
    }
    unsigned heard = 0;
    for (size_t i = 0; i < COUNT_OF(servers); i++) {
        uint8_t bit;
        peer_hear(&servers[i], &bit, 1);
        heard |= bit;
        peer_join(&servers[i]);
    }
    assert_int_equal(heard, 7);
}

static void a_blocked_wait_uses_no_processor(struct end *end)
{
    post_recv(end, recv_desc(end, 8));
    connect_ends(end);
    const int64_t before = cpu_time_ns();
    assert_vip(VipRecvWait(end->vi, 500, &(VIP_DESCRIPTOR *){NULL}), VIP_TIMEOUT);
    assert_in_range(cpu_time_ns() - before, 0, 50 * 1000 * 1000);
}

static void closing_a_nic_releases_all_that_it_had(struct end *end)
{
    const int descriptors = count_descriptors();
    const int threads = count_threads();
    struct end second = {.peer = end->peer, .server = end->server, .test_id = end->test_id};
    end_open(&second, "VINIC", RD);
    VIP_CQ_HANDLE cq;
    ok(VipCreateCQ(second.nic, 16, &cq));
    second.vi = new_vi(&second, cq, cq);
    post_recv(&second, recv_desc(&second, 8));
    connect_ends(&second);
    ok(VipConnectPeerRequest(new_vi(&second, NULL, NULL), ADDRESS(end, 7 + end->server), ADDRESS(end, 9),
                             VIP_INFINITE));
    end_close(&second);
    assert_int_equal(count_descriptors(), descriptors);
    assert_int_equal(count_mappings("memfd:"), 0);
    for (const int64_t deadline = clock_ms() + patience_ms(); count_threads() > threads; sleep_ms(1))
        assert_that(clock_ms() < deadline);
}

/* MP_Lite has a function of this name, which the dynamic linker gives to every library in place of the real one. */
__attribute__((visibility("default"))) int sem_wait(int id)
{
    fail_because("a library has called the program's own sem_wait(%d)", id);
}

#define ALONE_ON_BOTH_LINKS(body) \
    SCENARIO(run_alone, body, "shm", RD, #body " (shm)"), SCENARIO(run_alone, body, "tcp", RD, #body " (tcp)")

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        AT_ALL_LEVELS(a_killed_peer_flushes_both_queues),
        ALONE_ON_BOTH_LINKS(sends_that_completed_survive_an_exit),
        ON_BOTH_LINKS(a_child_cannot_disturb_its_parent_but_can_connect_to_it),
        ON_BOTH_LINKS(a_surviving_child_does_not_hide_a_death),
        ALONE_ON_BOTH_LINKS(each_request_goes_to_one_of_the_processes_that_wait),
        ON_BOTH_LINKS(a_blocked_wait_uses_no_processor),
        ON_BOTH_LINKS(closing_a_nic_releases_all_that_it_had),
    };
    return RUN_TESTS(tests, argc, argv);
}
