/* SPDX-License-Identifier: BSD-2-Clause */
/* What each reliability level makes of each error in a send or receive. The client sends. */
#include "ends.h"

static const size_t lens[] = {64, LARGE};

/* The client's part when the server cannot take its message. A good one follows it. */
static void send_in_vain(struct end *end, VIP_DESCRIPTOR *desc, bool follow)
{
    peer_barrier(end->peer);
    post_send(end, desc);
    if (follow)
        post_send(end, send_desc(end, 8, 2));
    const uint32_t errors = next_send(end)->CS.Status & VIP_STATUS_ERROR_MASK;
    if (end->level == RD) /* it may have succeeded before the connection broke */
        assert_int_equal(errors & ~FLUSHED, 0);
    else
        assert_int_equal(errors, end->level == RR ? VIP_STATUS_REMOTE_DESC_ERROR : 0);
    if (follow && end->level == RD)
        next_send(end);
    else if (follow)
        expect_send(end, end->level == RR ? FLUSHED : 0);
}

/* The server's part: @desc fails with @errors, and the next message is delivered only on an unreliable VI. */
static void receive_in_vain(struct end *end, VIP_DESCRIPTOR *desc, uint32_t errors)
{
    post_recv(end, desc);
    const VIP_DESCRIPTOR *next = post_recv(end, recv_desc(end, 8));
    peer_barrier(end->peer);
    assert_ptr_equal(expect_recv(end, errors), desc);
    expect_recv(end, end->level == UR ? 0 : FLUSHED);
    if (end->level == UR)
        assert_pattern(data_of(next), 8, 2);
    else
        assert_that(is_zero(data_of(next), 8));
}

static void a_send_completes_as_its_level_promises(struct end *end)
{
    for (int i = 0; i < 2 && end->server; i++)
        post_recv(end, recv_desc(end, 8));
    connect_ends(end);
    const struct target target = share_target(end, (struct target){take(end, 8), end->key});
    if (end->server) {
        expect_recv(end, 0);
        expect_recv(end, 0);
        assert_pattern(target.address, 8, 2);
        return;
    }
    /* An unreliable write leaves only once the target has checked it, so that a refusal breaks nothing. */
    const bool at_once[] = {end->level != RR, end->level == RD};
    VIP_DESCRIPTOR *descs[] = {send_desc(end, 8, 1), rdma_desc(end, VIP_CONTROL_OP_RDMAWRITE, target, 8, 2)};
    for (size_t i = 0; i < COUNT_OF(descs); i++) {
        peer_stop(end->peer);
        post_send(end, descs[i]);
        if (at_once[i])
            expect_send(end, 0);
        else if (end->level == RR)
            assert_vip(VipSendWait(end->vi, 100, &(VIP_DESCRIPTOR *){NULL}), VIP_TIMEOUT);
        assert_sys(kill(end->peer->pid, SIGCONT));
        if (!at_once[i])
            expect_send(end, 0);
    }
    post_send(end, send_desc(end, 8, 3));
    expect_send(end, 0);
}

static void a_message_that_finds_no_receive_is_not_kept(struct end *end)
{
    connect_ends(end);
    for (size_t i = 0; i < 2 * COUNT_OF(lens); i++) {
        const bool is_write = i >= COUNT_OF(lens);
        const size_t len = lens[i % COUNT_OF(lens)];
        const struct target target = share_target(end, (struct target){take(end, len), end->key});
        if (end->server) {
            peer_barrier(end->peer);
            assert_ptr_equal(expect_error(end, VIP_ERROR_RECVQ_EMPTY).ViHandle, end->vi);
        } else {
            const unsigned write = VIP_CONTROL_OP_RDMAWRITE | VIP_CONTROL_IMMEDIATE;
            send_in_vain(end, is_write ? rdma_desc(end, write, target, len, 1) : send_desc(end, len, 1), false);
        }
        expect_aftermath(end);
    }
}

static void a_receive_that_is_too_small_fails_and_is_not_overrun(struct end *end)
{
    connect_ends(end);
    for (size_t i = 0; i < COUNT_OF(lens); i++) {
        if (end->server) {
            VIP_DESCRIPTOR *desc = recv_desc(end, lens[i]);
            desc->DS[0].Local.Length--;
            receive_in_vain(end, desc, VIP_STATUS_LENGTH_ERROR);
            assert_that(is_zero((uint8_t *)data_of(desc) + lens[i] - 1, 1));
        } else {
            VIP_DESCRIPTOR *desc = send_desc(end, lens[i], 1);
            memset(data_of(desc), 0xFF, lens[i]);
            send_in_vain(end, desc, true);
        }
        expect_aftermath(end);
    }
}

/* Returns a key that does not let our VI use all @len bytes at @buf, in the way numbered @way. */
enum { BAD_KEY_WAYS = 3 };
static VIP_MEM_HANDLE bad_key(struct end *end, void *buf, size_t len, size_t way)
{
    VIP_PROTECTION_HANDLE ptag = end->attributes.Ptag;
    if (way == 0)
        ok(VipCreatePtag(end->nic, &ptag));
    const VIP_MEM_HANDLE key = register_memory(end, buf, way == 1 ? len - 1 : len, ptag, true, true);
    if (way == 2)
        ok(VipDeregisterMem(end->nic, buf, key));
    return key;
}

static void a_bad_receive_fails_when_its_message_comes(struct end *end)
{
    connect_ends(end);
    for (size_t way = 0; way <= BAD_KEY_WAYS; way++) {
        const size_t len = lens[way % 2];
        if (end->server) {
            VIP_DESCRIPTOR *desc = recv_desc(end, len);
            if (way < BAD_KEY_WAYS)
                desc->DS[0].Local.Handle = bad_key(end, data_of(desc), len, way);
            else
                desc->CS.Reserved = 1;
            receive_in_vain(end, desc, way < BAD_KEY_WAYS ? VIP_STATUS_PROTECTION_ERROR : VIP_STATUS_FORMAT_ERROR);
            assert_that(is_zero(data_of(desc), len));
        } else {
            send_in_vain(end, send_desc(end, len, 1), true);
        }
        expect_aftermath(end);
    }
}

/* The client posts @bad between two good sends. None of it leaves, and the second arrives only on an unreliable VI. */
static void expect_bad_send(struct end *end, VIP_DESCRIPTOR *bad, uint32_t errors)
{
    const uint32_t afterwards = end->level == UR ? 0 : FLUSHED;
    for (int i = 0; i < 2 && end->server; i++)
        post_recv(end, recv_desc(end, LARGE));
    peer_barrier(end->peer);
    if (end->server) {
        assert_pattern(data_of(expect_recv(end, 0)), LARGE, 1);
        const VIP_DESCRIPTOR *second = expect_recv(end, afterwards);
        assert_int_equal(second->CS.Length, afterwards ? 0 : 5);
    } else {
        post_send(end, send_desc(end, LARGE, 1));
        post_send(end, bad);
        post_send(end, send_desc(end, 5, 2));
        expect_send(end, 0);
        assert_ptr_equal(expect_send(end, errors), bad);
        expect_send(end, afterwards);
    }
    expect_aftermath(end);
}

static void a_send_from_bad_memory_fails_in_its_turn(struct end *end)
{
    connect_ends(end);
    for (size_t way = 0; way < BAD_KEY_WAYS; way++) {
        VIP_DESCRIPTOR *desc = send_desc(end, 64, 3);
        desc->DS[0].Local.Handle = bad_key(end, data_of(desc), 64, way);
        expect_bad_send(end, desc, VIP_STATUS_PROTECTION_ERROR);
    }
}

static void a_malformed_send_fails_in_its_turn(struct end *end)
{
    connect_ends(end);
    const struct target anywhere = {end->arena, end->key};
    VIP_DESCRIPTOR *malformed[] = {
        new_desc(end, VIP_CONTROL_OP_RESERVED, 0),
        new_desc(end, 0x10, 0),
        new_desc(end, VIP_CONTROL_OP_RDMAWRITE, 0), /* with no address segment */
        new_desc(end, VIP_CONTROL_OP_SENDRECV, 253),
        new_desc(end, VIP_CONTROL_OP_SENDRECV, 0),
        rdma_desc(end, VIP_CONTROL_OP_RDMAWRITE, anywhere, 8, 3),
    };
    malformed[3]->CS.SegCount = 253;
    malformed[4]->CS.Reserved = 1;
    malformed[5]->DS[0].Remote.Reserved = 1;
    for (size_t i = 0; i < COUNT_OF(malformed); i++)
        expect_bad_send(end, malformed[i], VIP_STATUS_FORMAT_ERROR);
    if (end->level == UR)
        expect_bad_send(end, rdma_desc(end, VIP_CONTROL_OP_RDMAREAD, anywhere, 8, 0), VIP_STATUS_FORMAT_ERROR);

    VIP_DESCRIPTOR *miscounted = send_desc(end, 8, 3);
    miscounted->CS.Length++;
    expect_bad_send(end, miscounted, VIP_STATUS_LENGTH_ERROR);
    expect_bad_send(end, recv_desc(end, TEST_MTU + 1), VIP_STATUS_LENGTH_ERROR);
}

static void a_misplaced_descriptor_is_reported_and_not_queued(struct end *end)
{
    connect_ends(end);
    for (size_t way = 0; way <= BAD_KEY_WAYS; way++) {
        VIP_DESCRIPTOR *desc = send_desc(end, 64, 1);
        VIP_MEM_HANDLE key = end->key;
        if (way < BAD_KEY_WAYS)
            key = bad_key(end, desc, sizeof(desc->CS) + sizeof(desc->DS[0]), way);
        else
            desc = memmove((char *)desc + 8, desc, 48);
        desc->CS.Status = 0x5500;
        if (!end->server) {
            ok(way % 2 ? VipPostRecv(end->vi, desc, key) : VipPostSend(end->vi, desc, key));
            const VIP_ERROR_DESCRIPTOR error = expect_error(end, VIP_ERROR_POST_DESC);
            assert_that(error.DescriptorPtr == desc && error.ResourceCode == VIP_RESOURCE_DESCRIPTOR);
            assert_int_equal(desc->CS.Status, 0x5500);
            assert_vip(way % 2 ? VipRecvDone(end->vi, &desc) : VipSendDone(end->vi, &desc), VIP_DESCRIPTOR_ERROR);
            assert_null(desc);
        }
        expect_aftermath(end);
    }
}

static void a_full_queue_reports_an_overrun_and_is_flushed_whole(struct end *end)
{
    VIP_NIC_ATTRIBUTES nic;
    ok(VipQueryNic(end->nic, &nic));
    connect_ends(end);
    if (!end->server) {
        VIP_DESCRIPTOR *descs = take(end, (nic.MaxDescriptorsPerQueue + 1) * sizeof(*descs));
        for (size_t i = 0; i < nic.MaxDescriptorsPerQueue; i++)
            post_recv(end, &descs[i]);
        assert_int_equal(state_of(end->vi), VIP_STATE_CONNECTED);
        const VIP_DESCRIPTOR *extra = post_recv(end, &descs[nic.MaxDescriptorsPerQueue]);
        assert_ptr_equal(expect_error(end, VIP_ERROR_VI_OVERRUN).DescriptorPtr, extra);
        for (size_t i = 0; i < nic.MaxDescriptorsPerQueue; i++)
            assert_ptr_equal(expect_recv(end, FLUSHED), &descs[i]);
    }
    expect_aftermath(end);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        AT_ALL_LEVELS(a_send_completes_as_its_level_promises),
        AT_ALL_LEVELS(a_message_that_finds_no_receive_is_not_kept),
        AT_ALL_LEVELS(a_receive_that_is_too_small_fails_and_is_not_overrun),
        AT_ALL_LEVELS(a_bad_receive_fails_when_its_message_comes),
        AT_ALL_LEVELS(a_send_from_bad_memory_fails_in_its_turn),
        AT_ALL_LEVELS(a_malformed_send_fails_in_its_turn),
        AT_ALL_LEVELS(a_misplaced_descriptor_is_reported_and_not_queued),
        ON_BOTH_LINKS(a_full_queue_reports_an_overrun_and_is_flushed_whole),
    };
    return RUN_TESTS(tests, argc, argv);
}
