/* SPDX-License-Identifier: BSD-2-Clause */
/* Shows that the helpers can fail a test, and that the faults they set up are real. */
#include "support/support.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static void fail_quietly(struct peer *parent, void *arg)
{
    (void)parent;
    assert_non_null(freopen("/dev/null", "w", stderr));
    assert_non_null(arg);
}

static void join_a_failing_peer(struct peer *parent, void *arg)
{
    fail_quietly(parent, parent);
    peer_run(fail_quietly, arg);
}

static void a_failed_assertion_in_a_peer_fails_its_parent(void **unused)
{
    struct peer peer = peer_start(join_a_failing_peer, NULL);
    assert_int_not_equal(peer_wait(&peer, patience_ms()), 0);
    peer = peer_start(join_a_failing_peer, unused);
    assert_int_equal(peer_wait(&peer, patience_ms()), 0);
}

static void a_pattern_shows_a_wrong_seed_offset_or_byte(void **unused)
{
    (void)unused;
    uint8_t buf[10000];
    pattern_fill(buf, sizeof(buf), 7);
    assert_pattern_from(buf + 4099, 5000, 7, 4099);
    assert_in_range(pattern_mismatch(buf, sizeof(buf), 8, 0), 0, 7);
    assert_in_range(pattern_mismatch(buf, sizeof(buf), 7, UINT64_C(1) << 32), 0, 7);
    buf[9999] ^= 1;
    assert_int_equal(pattern_mismatch(buf, sizeof(buf), 7, 0), 9999);
}

static void read_own_memory(struct peer *parent, void *arg)
{
    (void)arg;
    const struct iovec piece = {parent, 1};
    deny_process_vm();
    assert_int_equal(process_vm_readv(getpid(), &piece, 1, &piece, 1, 0), -1);
    assert_int_equal(errno, EPERM);
}

static void process_vm_readv_can_be_denied(void **unused)
{
    peer_run(read_own_memory, unused);
}

static bool crosses(int from, int to, int timeout_ms)
{
    char byte = 0;
    assert_sys(send(from, &byte, 1, 0));
    return poll(&(struct pollfd){to, POLLIN, 0}, 1, timeout_ms) == 1 && recv(to, &byte, 1, 0) == 1;
}

static void cut_and_mend(struct peer *parent, void *arg)
{
    (void)parent, (void)arg;
    const struct net net = net_create();
    const struct sockaddr_in addr = {.sin_family = AF_INET, .sin_port = htons(9), .sin_addr = {inet_addr(NET_HOST_0)}};
    const int to = socket(AF_INET, SOCK_DGRAM, 0);
    assert_sys(bind(to, (const struct sockaddr *)&addr, sizeof(addr)));
    net_enter(&net, 1);
    const int from = socket(AF_INET, SOCK_DGRAM, 0);
    assert_sys(connect(from, (const struct sockaddr *)&addr, sizeof(addr)));
    assert_true(crosses(from, to, patience_ms()));
    net_cut(&net);
    assert_false(crosses(from, to, 50));
    net_mend(&net);
    assert_true(crosses(from, to, patience_ms()));
}

static void the_wire_between_two_hosts_can_be_cut(void **unused)
{
    peer_run(cut_and_mend, unused);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_failed_assertion_in_a_peer_fails_its_parent),
        cmocka_unit_test(a_pattern_shows_a_wrong_seed_offset_or_byte),
        cmocka_unit_test(process_vm_readv_can_be_denied),
        cmocka_unit_test(the_wire_between_two_hosts_can_be_cut),
    };
    return cmocka_run_group_tests(tests, NULL, peers_teardown);
}
