/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Traffic for the cases. An echo server gets random bytes and must return them. An SMB server gets a compound of ECHO
 * requests, which needs no login and is answered in full only if every header was reassembled in its place.
 */
#include "tester.h"

#include <stdlib.h>
#include <string.h>

#define SMB2_CREDITS_ASKED 8192
#define CREDIT_ROUNDS 64 /* a server may hand its SMB2 credits out a few at a time */

uint32_t segment_len(const struct tester *tester)
{
    return smbd_info(tester->now.conn).send_size - VD_SMBD_DATA_OFFSET;
}

size_t whole_len(size_t len)
{
    return len < SMB2_ECHO_LEN ? SMB2_ECHO_LEN : len - (len - SMB2_ECHO_LEN) % SMB2_ECHO_STRIDE;
}

static void forget_last(struct session *now)
{
    now->request.len = now->reply.len = now->reply_checked = 0;
    now->awaited_id = now->next_id;
    now->padded = false;
}

/* With too few SMB2 credits for a whole compound, the last ECHO is padded to the length. */
static void make_echoes(struct session *now, size_t len, uint16_t credits_asked)
{
    forget_last(now);
    for (bool more = true; more;) {
        const size_t start = now->request.len;
        smb2_add_echo(&now->request, now->next_id++, credits_asked);
        now->smb2_credits -= now->smb2_credits > 0;
        more = now->smb2_credits > 0 && start + SMB2_ECHO_STRIDE + SMB2_ECHO_LEN <= len;
        if (more)
            smb2_chain(&now->request, start);
    }
    now->padded = now->request.len < len;
    if (now->padded)
        bytes_add(&now->request, NULL, len - now->request.len);
}

static bool carry(struct tester *tester)
{
    return send_request(tester, segment_len(tester), NULL) && expect_reply(tester);
}

bool prepare(struct tester *tester, size_t len)
{
    struct session *now = &tester->now;
    if (!tester->target->speaks_smb2) {
        forget_last(now);
        arc4random_buf(bytes_add(&now->request, NULL, len), len);
        return true;
    }
    uint32_t before = 0;
    for (int i = 0; i < CREDIT_ROUNDS && now->smb2_credits > before && now->smb2_credits <= len / SMB2_ECHO_STRIDE;
         i++) {
        before = now->smb2_credits;
        make_echoes(now, SMB2_ECHO_LEN, SMB2_CREDITS_ASKED);
        if (!carry(tester))
            return false;
    }
    make_echoes(now, len, 1);
    return true;
}

struct shot fragment(const struct tester *tester, size_t offset, size_t len)
{
    const struct bytes *request = &tester->now.request;
    if (len > request->len - offset)
        len = request->len - offset;
    return (struct shot){
        .header = {.remaining_length = request->len - offset - len,
                   .data_offset = len ? VD_SMBD_DATA_OFFSET : 0,
                   .data_length = len},
        .data = request->data + offset,
        .data_at = VD_SMBD_DATA_OFFSET,
        .data_len = len,
    };
}

bool send_request(struct tester *tester, uint32_t segment, alter_fn *alter)
{
    if (segment > segment_len(tester))
        segment = segment_len(tester);
    const size_t count = vd_smbd_split(tester->now.request.len, segment, NULL, 0);
    for (size_t i = 0; i < count; i++) {
        struct shot shot = fragment(tester, i * segment, segment);
        if (alter)
            alter(tester, &shot, i, count - 1 - i);
        if (!fire(tester, shot))
            return false;
    }
    return true;
}

/* Checks one whole message of the reply. A server may answer a compound in several. */
static bool check_smb2_reply(struct tester *tester)
{
    struct session *now = &tester->now;
    while (now->reply_checked < now->reply.len) {
        struct smb2_part part;
        if (!smb2_next(now->reply.data, now->reply.len, &now->reply_checked, &part) || !(part.flags & SMB2_RESPONSE))
            return fail(tester, "the reply is not an SMB2 response");
        if (part.id != now->awaited_id++)
            return fail(tester, "the reply answers SMB2 request %llu, not %llu", (unsigned long long)part.id,
                        (unsigned long long)now->awaited_id - 1);
        if (part.status != 0 && !(now->padded && now->awaited_id == now->next_id))
            return fail(tester, "an SMB2 request failed with status 0x%08X", part.status);
        now->smb2_credits += part.credits;
    }
    return true;
}

static bool take_whole_message(struct tester *tester)
{
    struct session *now = &tester->now;
    uint64_t deadline = after_ms(tester->target->patience_ms);
    while (now->reply.len == now->reply_checked || now->owed > 0) {
        const struct vd_smbd_info info = smbd_info(now->conn);
        const bool starved = info.receive_credits == 0;
        if (starved && info.send_credits == 0)
            return fail(tester, "deadlock: the server spent its last credit and left us none");
        if ((starved || (now->probed && info.send_credits > 0)) && !send_empty(tester, 0))
            return false;
        if (!take(tester, deadline))
            return fail(tester, now->owed > 0 ? "the reply stopped part-way" : "no reply");
        if (now->last.data_length > 0)
            deadline = after_ms(tester->target->patience_ms);
    }
    return true;
}

bool expect_reply(struct tester *tester)
{
    struct session *now = &tester->now;
    if (tester->target->speaks_smb2) {
        while (now->awaited_id < now->next_id)
            if (!take_whole_message(tester) || !check_smb2_reply(tester))
                return false;
    } else if (!take_whole_message(tester)) {
        return false;
    } else if (now->reply.len != now->request.len || memcmp(now->reply.data, now->request.data, now->reply.len) != 0) {
        return fail(tester, "the echo of %zu bytes differs from them, and has %zu", now->request.len, now->reply.len);
    }
    now->reply.len = now->reply_checked = 0;
    return true;
}

bool exchange(struct tester *tester, size_t len)
{
    return prepare(tester, len) && carry(tester);
}

static void make_negotiate(struct session *now)
{
    uint8_t guid[16];
    arc4random_buf(guid, sizeof(guid));
    forget_last(now);
    smb2_add_negotiate(&now->request, guid);
    now->next_id++;
}

bool open_carrier(struct tester *tester, struct vd_smbd_request offer)
{
    if (!negotiate(tester, offer))
        return false;
    make_negotiate(&tester->now);
    return carry(tester);
}

bool detect_smb2(struct tester *tester)
{
    struct session *now = &tester->now;
    struct smb2_part part;
    if (!send_offer(tester, usual_offer()) || !expect_success(tester))
        return false;
    make_negotiate(now);
    return send_request(tester, segment_len(tester), NULL) && take_whole_message(tester) &&
           smb2_next(now->reply.data, now->reply.len, &now->reply_checked, &part) && (part.flags & SMB2_RESPONSE);
}
