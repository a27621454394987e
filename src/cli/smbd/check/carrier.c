/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Traffic for the cases. An echo server gets random bytes and must return them. An SMB server gets a NEGOTIATE request
 * of the length wanted, which needs no login, and must accept it; so a connection carries only one request.
 */
#include "tester.h"

#include <stdlib.h>
#include <string.h>

#define BULK_BEFORE_LOGIN 16384 /* ksmbd's limit */
#define TINY_RECEIVE 136        /* well under any NEGOTIATE response */

uint32_t segment_len(const struct tester *tester)
{
    return smbd_info(tester->now.conn).send_size - VD_SMBD_DATA_OFFSET;
}

bool prepare(struct tester *tester, size_t len)
{
    struct bytes *request = &tester->now.request;
    if (!tester->target->speaks_smb2)
        arc4random_buf(bytes_add(request, NULL, len), len);
    else if (len >= SMB2_NEGOTIATE_LEN)
        smb2_add_negotiate(request, len);
    else
        return skip(tester, "no SMB2 request of ours fits %zu bytes", len);
    return true;
}

bool open_for_long_reply(struct tester *tester, size_t len)
{
    struct vd_smbd_request offer = usual_offer();
    if (tester->target->speaks_smb2) {
        offer.credits_requested = 1;
        offer.max_receive_size = TINY_RECEIVE;
        len = SMB2_NEGOTIATE_LEN;
    }
    return negotiate(tester, offer) && prepare(tester, len) && send_request(tester, segment_len(tester), NULL);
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

static bool take_reply(struct tester *tester)
{
    struct session *now = &tester->now;
    uint64_t deadline = after_ms(tester->target->patience_ms);
    while (now->reply.len == 0 || now->owed > 0) {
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

static bool reply_is_smb2(const struct session *now, struct smb2_part *part)
{
    return smb2_next(now->reply.data, now->reply.len, &(size_t){0}, part) && (part->flags & SMB2_RESPONSE);
}

bool expect_reply(struct tester *tester)
{
    struct session *now = &tester->now;
    struct smb2_part part;
    if (!take_reply(tester))
        return false;
    if (!tester->target->speaks_smb2) {
        if (now->reply.len != now->request.len || memcmp(now->reply.data, now->request.data, now->reply.len) != 0)
            return fail(tester, "the echo of %zu bytes differs, and has %zu", now->request.len, now->reply.len);
    } else if (!reply_is_smb2(now, &part)) {
        return fail(tester, "the reply is not an SMB2 response");
    } else if (smb2_dialect(&part) == 0) {
        return fail(tester, "NEGOTIATE failed with status 0x%08X", part.status);
    }
    now->reply.len = 0;
    return true;
}

bool exchange(struct tester *tester, struct vd_smbd_request offer, size_t len)
{
    return negotiate(tester, offer) && prepare(tester, len) && send_request(tester, segment_len(tester), NULL) &&
           expect_reply(tester);
}

static bool carries(const struct target *target, size_t len)
{
    struct tester tester = {.target = target};
    const bool carried = exchange(&tester, usual_offer(), len);
    hang_up(&tester);
    return carried;
}

bool survey(struct tester *tester, struct target *target)
{
    struct smb2_part part;
    if (!dial(tester))
        return false;
    smb2_add_negotiate(&tester->now.request, SMB2_NEGOTIATE_LEN);
    target->speaks_smb2 = send_offer(tester, usual_offer()) && expect_success(tester) &&
                          send_request(tester, segment_len(tester), NULL) && take_reply(tester) &&
                          reply_is_smb2(&tester->now, &part);
    hang_up(tester);
    const bool limited = target->speaks_smb2 && !carries(target, BULK) && carries(target, BULK_BEFORE_LOGIN);
    target->bulk = limited ? BULK_BEFORE_LOGIN : BULK;
    return true;
}
