/* SPDX-License-Identifier: BSD-2-Clause */
/* The quick ways from an eager packet to a receive that is waiting for it. All else goes to vd_dispatch_packet(). */
#include "vi/incoming.h"

#include <assert.h>

VD_INLINE bool is_plain_for(const struct vd_receive *receive, size_t len)
{
    return !(receive->flags & VD_RECV_SPECIAL) && len <= receive->len;
}

/* The completion of @receive by the eager @packet, with @len bytes of payload. */
VD_INLINE void describe(struct vd_completion *out, struct vd_conn *conn, const struct vd_receive *receive,
                        const uint8_t *packet, size_t len, uint64_t tag, unsigned flags)
{
    *out = (struct vd_completion){
        .context = receive->posted.context,
        .conn = conn,
        .buf = receive->buf,
        .len = len,
        .sent_len = len,
        .tag = tag,
        .imm = flags & VD_IMM ? vd_load_le64(packet + vd_eager_size(VD_LAYOUT_SEQUENCED, flags & ~VD_IMM)) : 0,
        .op = VD_OP_RECV,
        .flags = flags,
    };
}

static_assert(VD_COPY_SHORT <= VD_TINY_MAX, "the quick way earns no byte credit");

/* The ways to deliver a whole eager packet to a plain receive with no arrival ahead of it, which make no object. */
enum way {
    QUICK,  /* a short payload for the oldest receive: no call is needed, so no register is saved */
    SEARCH, /* any other */
};

VD_INLINE bool deliver_at_once(struct vd_link *link, const uint8_t *data, size_t len, uint64_t head, unsigned flags,
                               enum way way)
{
    struct vd_conn *conn = link->owner;
    struct vd_queue *queue = &link->worker->queue;
    struct vd_matcher *matcher = vd_matcher_for(conn->engine, flags);
    const size_t header_len = vd_eager_size(VD_LAYOUT_SEQUENCED, flags);
    const size_t payload_len = len - header_len;
    const uint64_t expected = vd_eager_word(VD_LAYOUT_SEQUENCED, flags, payload_len) | (uint64_t)conn->rx.sequence
                                                                                           << 32;
    if (VD_UNLIKELY(payload_len > (way == QUICK ? VD_COPY_SHORT : VD_EAGER_LEN_MAX) || head != expected ||
                    conn->rx.arrival_count > 0 || !vd_queue_has_slot(queue)))
        return false;
    if (VD_UNLIKELY(way == QUICK && conn->rx.owed_messages + 1 >= VD_CREDIT_MESSAGES))
        return false;

    const uint64_t tag = flags & VD_TAGGED ? vd_load_le64(data + 8) : 0;
    struct vd_posted *posted = vd_match_first(matcher, conn->source, tag);
    bool indexed = false;
    if (way == SEARCH && !posted)
        posted = vd_match_find_posted(matcher, conn->source, tag, &indexed);
    if (VD_UNLIKELY(!posted))
        return false;
    struct vd_receive *receive = vd_receive_of(posted);
    uint8_t *buf = receive->buf;
    if (VD_UNLIKELY(!is_plain_for(receive, payload_len)))
        return false;

    conn->rx.sequence++;
    describe(queue->next++, conn, receive, data, payload_len, tag, flags);
    if (indexed)
        vd_match_unpost(matcher, posted, true);
    else
        vd_list_unlink(&posted->node);
    if (way == QUICK ? vd_list_empty(&matcher->fresh) : vd_match_none_posted(matcher))
        link->enough = true;
    vd_pool_put(&conn->engine->receives, receive);
    vd_copy(buf, data + header_len, payload_len);
    if (vd_credit_earn(conn, vd_credit_cost(payload_len)) && way == SEARCH)
        vd_control_return_credit(conn);
    return true;
}

/* What the flags would be if @head began an eager packet. */
VD_INLINE unsigned flags_of(uint64_t head)
{
    return (head >> 8 & 1 ? VD_TAGGED : 0) | ((head & 0xff) == VD_PKT_EAGER_IMM ? VD_IMM : 0);
}

static VD_NOINLINE void on_whole_packet(struct vd_link *link, const uint8_t *data, size_t len)
{
    const uint64_t head = vd_load_le64(data);
    if (!deliver_at_once(link, data, len, head, flags_of(head), SEARCH))
        vd_dispatch_packet(link, data, len, false);
}

VD_INLINE bool deliver_quickly(struct vd_link *link, const uint8_t *data, size_t len, uint64_t head)
{
    if (head >> 8 & 1)
        return (head & 0xff) == VD_PKT_EAGER ? deliver_at_once(link, data, len, head, VD_TAGGED, QUICK)
                                             : deliver_at_once(link, data, len, head, VD_TAGGED | VD_IMM, QUICK);
    return deliver_at_once(link, data, len, head, 0, QUICK);
}

void vd_deliver_packet(struct vd_link *link, const uint8_t *data, size_t len, bool more)
{
    if (VD_UNLIKELY(len < sizeof(uint64_t) || more))
        vd_dispatch_packet(link, data, len, more);
    else if (VD_UNLIKELY(!deliver_quickly(link, data, len, vd_load_le64(data))))
        on_whole_packet(link, data, len);
}

/* deliver_at_once() for a run of one kind, with all that it would read and write for each kept in registers. */
VD_INLINE size_t deliver_run(struct vd_link *link, const struct iovec *packets, size_t count, unsigned flags)
{
    struct vd_conn *conn = link->owner;
    struct vd_queue *queue = &link->worker->queue;
    struct vd_matcher *matcher = vd_matcher_for(conn->engine, flags);
    if (conn->rx.arrival_count > 0 || matcher->indexed_count > 0)
        return 0;
    const size_t header_len = vd_eager_size(VD_LAYOUT_SEQUENCED, flags);
    const uint64_t source = conn->source;
    struct vd_pool pool = conn->engine->receives;
    struct vd_completion *completion = queue->next;
    struct vd_node *oldest = matcher->fresh.next;
    uint64_t shape = vd_eager_word(VD_LAYOUT_SEQUENCED, flags, 0) | (uint64_t)conn->rx.sequence << 32;
    count = vd_min(vd_min(count, queue->end - completion),
                   VD_CREDIT_MESSAGES - 1 - vd_min(conn->rx.owed_messages, VD_CREDIT_MESSAGES - 1));
    for (const struct iovec *packet = packets; packet < packets + count && oldest != &matcher->fresh; packet++) {
        const uint8_t *data = packet->iov_base;
        const size_t len = packet->iov_len - header_len;
        struct vd_receive *receive = VD_CONTAINER(oldest, struct vd_receive, posted.node);
        if (len > VD_COPY_SHORT || vd_load_le64(data) != (shape | len << VD_EAGER_LEN_SHIFT))
            break;
        const uint64_t tag = flags & VD_TAGGED ? vd_load_le64(data + 8) : 0;
        if (!vd_pattern_fits(&receive->posted.pattern, source, tag) || !is_plain_for(receive, len))
            break;
        describe(completion++, conn, receive, data, len, tag, flags);
        vd_copy(receive->buf, data + header_len, len);
        oldest = oldest->next;
        vd_pool_put(&pool, receive);
        shape += 1ULL << 32;
    }
    count = completion - queue->next;
    queue->next = completion;
    conn->engine->receives.spare = pool.spare;
    conn->rx.sequence += count;
    conn->rx.owed_messages += count;
    matcher->fresh.next = oldest;
    oldest->prev = &matcher->fresh;
    link->enough = count > 0 && oldest == &matcher->fresh;
    return count;
}

size_t vd_deliver_packets(struct vd_link *link, const struct iovec *packets, size_t count)
{
    const unsigned flags = packets->iov_len >= sizeof(uint64_t) ? flags_of(vd_load_le64(packets->iov_base)) : 0;
    if (flags & VD_TAGGED)
        return flags & VD_IMM ? deliver_run(link, packets, count, VD_TAGGED | VD_IMM)
                              : deliver_run(link, packets, count, VD_TAGGED);
    return deliver_run(link, packets, count, 0);
}
