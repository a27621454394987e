/* SPDX-License-Identifier: BSD-2-Clause */
/* A rank that computes is not dead. The four cases run side by side, since each lasts longer than the time-out. */
#include "node.h"

#define COMPUTE_MS 11500 /* the engine's time-out is 10 s */

static void exchange_after(struct node *node, bool sender_computes)
{
    static uint8_t buf[MIB];
    if (node->rank == 0) {
        pattern_fill(buf, MIB, 8);
        post(fi_send(node->ep, buf, MIB, NULL, node->other, NULL));
        post(fi_inject(node->ep, "x", 1, node->other)); /* it must not hold the caller until the peer answers */
    }
    peer_barrier(&node->peer);
    if ((node->rank == 0) == sender_computes)
        sleep_ms(COMPUTE_MS);
    char byte = 'x';
    if (node->rank == 1) {
        post(fi_recv(node->ep, buf, MIB, NULL, FI_ADDR_UNSPEC, NULL));
        post(fi_recv(node->ep, memset(&byte, 0, 1), 1, NULL, FI_ADDR_UNSPEC, NULL));
        node_expect(node, 0);
    }
    node_expect(node, 0);
    assert_pattern(buf, MIB, 8);
    assert_int_equal(byte, 'x');
}

static void listener_computes(struct node *node)
{
    exchange_after(node, false);
}

static void connector_computes(struct node *node)
{
    exchange_after(node, true);
}

static void run_case(struct peer *parent, void *arg)
{
    (void)parent;
    const uintptr_t number = (uintptr_t)arg;
    run_pair_on(number % 2 ? "tcp" : "shm", NULL, number / 2 ? connector_computes : listener_computes);
}

static void either_end_of_a_new_connection_may_compute_past_the_time_out(void **unused)
{
    (void)unused;
    struct peer cases[4];
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cases[i] = peer_start(run_case, CONTEXT(i));
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        peer_join(&cases[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(either_end_of_a_new_connection_may_compute_past_the_time_out),
    };
    return cmocka_run_group_tests(tests, use_provider, NULL);
}
