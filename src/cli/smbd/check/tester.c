/* SPDX-License-Identifier: BSD-2-Clause */
/* Verdicts, connections, and single Data Transfers with the credits kept by hand. */
#include "tester.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define NS_PER_MS 1000000
#define WINDOW_MAX 255

static void conclude(struct tester *tester, enum verdict verdict, const char *format, va_list args)
{
    if (tester->verdict != PASSED)
        return;
    const int used = snprintf(tester->reason, sizeof(tester->reason), "%s%s", tester->step, *tester->step ? ": " : "");
    vsnprintf(tester->reason + used, sizeof(tester->reason) - used, format, args);
    tester->verdict = verdict;
}

bool fail(struct tester *tester, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    conclude(tester, FAILED, format, args);
    va_end(args);
    return false;
}

bool skip(struct tester *tester, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    conclude(tester, SKIPPED, format, args);
    va_end(args);
    return false;
}

bool variant(struct tester *tester, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(tester->step, sizeof(tester->step), format, args);
    va_end(args);
    return true;
}

bool lost(struct tester *tester, int status, const char *doing)
{
    if (status == -EAGAIN && tester->now.offended)
        return fail(tester, "still connected after %s", cli_time_text(tester->target->patience_ms * 1e6).text);
    if (status == -EAGAIN)
        return fail(tester, "timed out %s", doing);
    if (status == -ENOBUFS)
        return fail(tester, "the server sent a message that it had no credit for");
    if (status == -EBADMSG)
        return fail(tester, "the server sent a message shorter than its header");
    if (tester->now.offended) {
        tester->now.dropped = true;
        return false;
    }
    return fail(tester, "disconnected %s (%s)", doing, smbd_error(tester->now.conn, status));
}

struct vd_smbd_request usual_offer(void)
{
    return (struct vd_smbd_request){
        .min_version = VD_SMBD_VERSION,
        .max_version = VD_SMBD_VERSION,
        .credits_requested = 10,
        .preferred_send_size = 1364,
        .max_receive_size = 1364,
        .max_fragmented_size = 1 << 20,
    };
}

void hang_up(struct tester *tester)
{
    if (tester->now.conn)
        vd_smbd_abort(tester->now.conn);
    vd_smbd_close(tester->now.conn);
    bytes_free(&tester->now.request);
    bytes_free(&tester->now.reply);
    tester->now = (struct session){0};
}

bool dial(struct tester *tester)
{
    const struct target *target = tester->target;
    const struct vd_smbd_opts opts = {.size = sizeof(opts), .flags = VD_SMBD_MANUAL};
    hang_up(tester);
    if (vd_smbd_connect(target->worker, target->address, &opts, &tester->now.conn) != 0)
        return fail(tester, "cannot connect: %s", vd_worker_error(target->worker));
    return true;
}

bool send_offer(struct tester *tester, struct vd_smbd_request offer)
{
    struct session *now = &tester->now;
    now->offer = offer;
    now->requested = offer.credits_requested;
    const int status = vd_smbd_negotiate(now->conn, &offer, &now->response, tester->target->patience_ms);
    return status == 0 || lost(tester, status, "waiting for the negotiate response");
}

bool expect_success(struct tester *tester)
{
    const struct vd_smbd_response *response = &tester->now.response;
    if (response->status != 0)
        return fail(tester, "the negotiate response has status 0x%08X", response->status);
    if (response->credits_granted == 0)
        return fail(tester, "the negotiate response grants no credit");
    if (response->max_receive_size < 128)
        return fail(tester, "MaxReceiveSize is %u, under 128", response->max_receive_size);
    return true;
}

bool negotiate(struct tester *tester, struct vd_smbd_request offer)
{
    return dial(tester) && send_offer(tester, offer) && expect_success(tester);
}

uint64_t after_ms(uint64_t ms)
{
    return cli_now_ns() + ms * NS_PER_MS;
}

static const char *fault_in_last(const struct session *now)
{
    const struct vd_smbd_transfer *header = &now->last;
    const uint64_t announced = (uint64_t)header->data_length + header->remaining_length;
    if (now->last_len > now->offer.max_receive_size)
        return "is longer than our MaxReceiveSize";
    if (header->credits_requested == 0)
        return "has CreditsRequested 0";
    if (header->data_offset % 8 != 0 || (header->data_length > 0 && header->data_offset < VD_SMBD_DATA_OFFSET))
        return "has a bad DataOffset";
    if ((uint64_t)header->data_offset + header->data_length > now->last_len)
        return "has a payload that reaches beyond its end";
    if (announced > now->offer.max_fragmented_size)
        return "announces more than our MaxFragmentedSize";
    if (header->data_length > 0 && now->owed > 0 && announced != now->owed)
        return "has lengths that contradict the fragment before";
    if (now->reply.len > 2 * (size_t)now->offer.max_fragmented_size)
        return "adds to a reply that is already far too long";
    return NULL;
}

bool take(struct tester *tester, uint64_t deadline)
{
    struct session *now = &tester->now;
    const uint64_t clock = cli_now_ns();
    if (clock >= deadline)
        return false;
    struct vd_smbd_message *raw;
    const int status = vd_smbd_recv_transfer(now->conn, &now->last, &raw, (int)((deadline - clock) / NS_PER_MS) + 1);
    if (status < 0)
        return status != -EAGAIN && lost(tester, status, "while waiting for a message");

    now->last_len = raw->len;
    now->probed |= now->last.flags & VD_SMBD_RESPONSE_REQUESTED;
    const char *fault = fault_in_last(now);
    if (!fault && now->last.data_length > 0) {
        bytes_add(&now->reply, raw->data + now->last.data_offset, now->last.data_length);
        now->owed = now->last.remaining_length;
    }
    vd_smbd_message_free(raw);
    if (fault)
        return fail(tester, "a Data Transfer from the server %s", fault);
    return !now->inspect || now->inspect(tester);
}

/* Keeps the server at as many credits as we asked of it, and grants one more if we spend our last. */
static uint16_t post_receives(const struct session *now)
{
    const struct vd_smbd_info info = smbd_info(now->conn);
    const uint32_t window = now->offer.credits_requested < WINDOW_MAX ? now->offer.credits_requested : WINDOW_MAX;
    const uint32_t wanted = info.receive_credits < window ? window - info.receive_credits : info.send_credits == 1;
    uint16_t posted = 0;
    while (posted < wanted && vd_smbd_post_receive(now->conn) == 0)
        posted++;
    return posted;
}

bool fire(struct tester *tester, struct shot shot)
{
    struct session *now = &tester->now;
    const uint64_t deadline = after_ms(tester->target->patience_ms);
    while (smbd_info(now->conn).send_credits == 0)
        if (!take(tester, deadline))
            return !now->dropped && fail(tester, "the server left us without a credit");

    struct bytes rest = {0};
    if (shot.data_len > 0) {
        bytes_add(&rest, NULL, shot.data_at - VD_SMBD_TRANSFER_LEN);
        bytes_add(&rest, shot.data, shot.data_len);
    }
    if (shot.padded_len > VD_SMBD_TRANSFER_LEN + rest.len)
        bytes_add(&rest, NULL, shot.padded_len - VD_SMBD_TRANSFER_LEN - rest.len);
    shot.header.credits_requested = now->requested;
    shot.header.credits_granted = post_receives(now);
    const int status = vd_smbd_send_transfer(now->conn, &shot.header, rest.data, rest.len, tester->target->patience_ms);
    bytes_free(&rest);
    if (status < 0)
        return lost(tester, status, "while sending");
    now->probed = false;
    now->offended |= shot.offends;
    return true;
}

bool send_empty(struct tester *tester, uint16_t flags)
{
    return fire(tester, (struct shot){.header.flags = flags});
}

bool idle_for(struct tester *tester, uint64_t ms)
{
    const uint64_t deadline = after_ms(ms);
    while (take(tester, deadline))
        continue;
    return tester->verdict == PASSED;
}

bool expect_drop_after(struct tester *tester, uint64_t ms, bool may_reply)
{
    struct session *now = &tester->now;
    const uint64_t wait_ms = ms + tester->target->patience_ms;
    const uint64_t deadline = after_ms(wait_ms);
    now->offended = true;
    while (tester->verdict == PASSED && !now->dropped && (may_reply || now->reply.len == 0) && take(tester, deadline))
        continue;
    if (!may_reply && now->reply.len > 0)
        return fail(tester, "the server replied instead of disconnecting");
    if (!now->dropped)
        return fail(tester, "still connected after %s", cli_time_text((double)wait_ms * NS_PER_MS).text);
    return tester->verdict == PASSED;
}

bool expect_drop(struct tester *tester)
{
    return expect_drop_after(tester, 0, false);
}
