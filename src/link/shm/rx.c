/* SPDX-License-Identifier: BSD-2-Clause */
/* Reading the peer's ring, and the reader's half of sleeping. */
#include "link/shm/shm.h"

#include <errno.h>

#define PIECE sizeof(struct vd_shm_piece)
#define BATCH_BYTES (VD_SHM_RING / 8) /* of ring; then space is returned, and other links get their turn */
#define SHORT_MAX 512
#define TIMED_MIN (16 * VD_KIB)
#define TIMED_EVERY 8
#define RUN_MAX 32
#define PREFETCH_MAX VD_KIB
#define BATCH_PAYLOAD (2 * VD_MIB)
#define FENCED_BATCHES 64 /* a reader that sleeps this often is better served by fences than by membarrier() */

static void corrupt(struct vd_shm *shm)
{
    vd_shm_end(shm, -EPROTO, "the peer's ring is corrupt");
}

static uint64_t ring_position(const struct vd_shm_rx *rx)
{
    return rx->lap + (uint64_t)(rx->at - rx->area->ring);
}

/* Reads the next record's word, less its stamp. Returns whether that record is there. */
VD_INLINE bool peek(const struct vd_shm_rx *rx, uint64_t *word)
{
    *word = atomic_load_explicit(vd_shm_word_at(rx->at), memory_order_acquire) ^ rx->stamp;
    return !(*word & VD_SHM_STAMP_BITS);
}

static void return_space(struct vd_shm *shm)
{
    atomic_store_explicit(&shm->rx.area->ring_taken, ring_position(&shm->rx), memory_order_release);
    vd_shm_notify(shm, VD_SHM_BELL_SPACE);
}

/* Has the lines on their way while the header is being looked at. */
static void prefetch(const uint8_t *from, const uint8_t *to)
{
    for (; from < to; from += VD_CACHE_LINE)
        __builtin_prefetch(from);
}

static const uint8_t *find_payload(struct vd_shm *shm, const struct vd_shm_piece *piece, const uint8_t *body,
                                   size_t body_len)
{
    if (piece->len > piece->remaining)
        return NULL;
    if (piece->place == VD_SHM_INLINE)
        return piece->len == body_len - PIECE ? body + PIECE : NULL;
    if (piece->place != VD_SHM_IN_BULK)
        return vd_shm_in_slot(shm, piece->place - VD_SHM_IN_BLOCK, piece->offset, piece->len);
    const size_t at = piece->offset % VD_SHM_BULK;
    prefetch(shm->rx.area->bulk + at, shm->rx.area->bulk + vd_min(at + vd_min(piece->len, PREFETCH_MAX), VD_SHM_BULK));
    return piece->len <= VD_SHM_BULK - at ? shm->rx.area->bulk + at : NULL;
}

static bool invalidate(struct vd_shm *shm, uint32_t key)
{
    if (key == 0 || vd_window_invalidate(&shm->link, key) == 0)
        return true;
    vd_shm_refuse(shm, VD_REMOTE_WRITE);
    return false;
}

static void too_long(struct vd_shm *shm)
{
    vd_shm_end(shm, -EMSGSIZE, "the peer sent a message over our limit");
}

static void copy_out(struct vd_shm *shm, struct vd_cursor *to, const uint8_t *payload, const struct vd_shm_piece *piece)
{
    struct vd_shm_costs *costs = &shm->rx.costs;
    const bool timed = piece->place == VD_SHM_IN_BULK && vd_min(piece->len, to->left) >= TIMED_MIN &&
                       costs->pieces++ % TIMED_EVERY == 0;
    const uint64_t began = timed ? vd_now() : 0;
    const size_t len = vd_cursor_write(to, payload, piece->len);
    if (timed)
        vd_shm_note_cost(&costs->staged, began, len);
}

static void take_send(struct vd_shm *shm, const struct vd_shm_piece *piece, const uint8_t *payload)
{
    struct vd_link *link = &shm->link;
    struct vd_shm_rx *rx = &shm->rx;
    const bool first = rx->send_left == 0;
    const bool more = piece->len < piece->remaining;
    if (first ? more && piece->len < VD_LINK_HEAD : piece->remaining != rx->send_left) {
        corrupt(shm);
        return;
    }
    if (piece->remaining > link->max_recv) {
        too_long(shm);
        return;
    }
    rx->send_left = piece->remaining - piece->len;
    if (!more && !invalidate(shm, piece->key))
        return;
    if (first) {
        rx->send_len = rx->send_left;
        link->sink = (struct vd_cursor){0};
        link->handler->message(link, payload, piece->len, more);
    } else {
        copy_out(shm, &link->sink, payload, piece);
        if (!more)
            link->handler->rest(link, rx->send_len);
    }
    link->invalidated = 0;
}

/* The whole of what remains is checked, so a write that runs past its region changes nothing. */
static void take_write(struct vd_shm *shm, const struct vd_shm_piece *piece, const uint8_t *payload)
{
    struct vd_cursor target;
    if (piece->remaining == 0)
        return;
    if (vd_link_acquire(&shm->link, piece->key, piece->addr, piece->remaining, VD_REMOTE_WRITE, &target) != 0) {
        vd_shm_refuse(shm, VD_REMOTE_WRITE);
        return;
    }
    if (shm->link.ordered)
        vd_cursor_write_ordered(&target, payload, piece->len);
    else
        copy_out(shm, &target, payload, piece);
    vd_link_release(piece->key);
}

/* A peer that has ended its link has told its program that the buffers it lent are free again. */
static bool still_lent(struct vd_shm *shm, const struct vd_shm_piece *piece)
{
    if (piece->place < VD_SHM_IN_BLOCK || vd_shm_peer_open(shm))
        return true;
    vd_shm_end(shm, -ECONNRESET, "the peer ended the connection in the middle of a transfer");
    return false;
}

static void take_response(struct vd_shm *shm, const struct vd_shm_piece *piece, const uint8_t *payload)
{
    struct vd_shm_tx *tx = &shm->tx;
    struct vd_link_op *op = VD_CONTAINER(tx->reads.next, struct vd_link_op, node);
    if (vd_list_empty(&tx->reads) || piece->remaining != op->data.left) {
        corrupt(shm);
        return;
    }
    vd_cursor_write(&op->data, payload, piece->len);
    if (op->data.left == 0) {
        vd_list_remove(&op->node);
        tx->read_count--;
        op->done(op);
    }
}

/* Returns the length of the payload. */
static size_t take_piece(struct vd_shm *shm, uint32_t kind, const uint8_t *body, size_t len)
{
    struct vd_shm_piece piece;
    if (len < PIECE) {
        corrupt(shm);
        return 0;
    }
    memcpy(&piece, body, PIECE);
    atomic_signal_fence(memory_order_seq_cst); /* from here on, only the copy is read */
    const uint8_t *payload = find_payload(shm, &piece, body, len);
    if (!payload || kind < VD_SHM_SEND || kind > VD_SHM_BLOCK ||
        (kind != VD_SHM_WRITE && piece.place >= VD_SHM_IN_BLOCK))
        corrupt(shm);
    else if (kind == VD_SHM_RESPONSE)
        take_response(shm, &piece, payload);
    else if (kind == VD_SHM_BLOCK)
        vd_shm_import(shm, &piece);
    else if (shm->closing)
        ; /* nothing more is delivered */
    else if (kind == VD_SHM_SEND)
        take_send(shm, &piece, payload);
    else if (kind == VD_SHM_READ)
        vd_shm_queue_response(shm, &piece);
    else if (still_lent(shm, &piece)) {
        take_write(shm, &piece, payload);
        still_lent(shm, &piece);
    }
    if (piece.place == VD_SHM_IN_BULK) {
        atomic_store_explicit(&shm->rx.area->bulk_taken, piece.offset + piece.len, memory_order_release);
        vd_shm_light_beacon(shm);
    }
    return piece.len;
}

/* Any record, with every check. Returns the length of a piece's payload. */
static VD_NOINLINE size_t take_record(struct vd_shm *shm, uint64_t word)
{
    struct vd_shm_rx *rx = &shm->rx;
    const uint32_t kind = word >> 32;
    const uint32_t len = (uint32_t)word;
    uint8_t *record = rx->at;
    if (kind == VD_SHM_WRAP) {
        rx->at = rx->area->ring;
        rx->lap += VD_SHM_RING;
        rx->stamp ^= VD_SHM_STAMP_BITS;
        return 0;
    }
    if (len >= VD_SHM_RING || vd_shm_record_end(record, len) >= rx->area->ring + VD_SHM_RING) {
        corrupt(shm);
        return 0;
    }
    rx->at = vd_shm_record_end(record, len);
    if (kind != VD_SHM_MESSAGE)
        return take_piece(shm, kind, record + VD_SHM_WORD, len);
    prefetch(record + VD_CACHE_LINE, rx->at);
    if (shm->closing)
        return 0;
    if (rx->send_left > 0)
        corrupt(shm);
    else if (len > shm->link.max_recv)
        too_long(shm);
    else
        shm->link.handler->message(&shm->link, record + VD_SHM_WORD, len, false);
    return 0;
}

/* Where the quick way through short messages must end: at once, unless they can all be delivered unchecked. */
VD_INLINE const uint8_t *quick_end(const struct vd_shm *shm, const uint8_t *batch_end)
{
    const uint8_t *last_slot = shm->rx.area->ring + VD_SHM_RING - VD_SHM_SLOT;
    if (VD_UNLIKELY(shm->rx.send_left > 0 || shm->closing || shm->link.max_recv < SHORT_MAX))
        return NULL;
    return batch_end < last_slot ? batch_end : last_slot;
}

/* Offers the owner the short messages that are next, all at once. Returns whether it took any. */
static VD_NOINLINE bool take_run(struct vd_shm *shm, const uint8_t *until)
{
    struct iovec run[RUN_MAX];
    const uint64_t message = shm->rx.stamp | vd_shm_word(VD_SHM_MESSAGE, 0);
    size_t count = 0;
    for (uint8_t *record = shm->rx.at; count < RUN_MAX; count++) {
        const uint64_t len = atomic_load_explicit(vd_shm_word_at(record), memory_order_acquire) - message;
        if (len > SHORT_MAX || vd_shm_record_end(record, len) > until)
            break;
        run[count] = (struct iovec){record + VD_SHM_WORD, len};
        record = vd_shm_record_end(record, len);
    }
    count = count > 0 ? shm->link.handler->messages(&shm->link, run, count) : 0;
    if (count > 0)
        shm->rx.at = vd_shm_record_end((uint8_t *)run[count - 1].iov_base - VD_SHM_WORD, run[count - 1].iov_len);
    return count > 0;
}

/* A close or an end stops the batch by way of `enough`. */
VD_INLINE void take_batch(struct vd_shm *shm, uint64_t word)
{
    struct vd_link *link = &shm->link;
    struct vd_shm_rx *rx = &shm->rx;
    const uint8_t *batch_end = rx->at + BATCH_BYTES;
    const uint8_t *quick_until = quick_end(shm, batch_end);
    uint64_t payload = 0;
    unsigned wraps = 0;
    unsigned taken = 0;
    bool runs = true;
    link->enough = false;
    shm->tx.unanswered = 0;
    do {
        const uint64_t len = word - vd_shm_word(VD_SHM_MESSAGE, 0); /* any other kind makes this huge */
        uint8_t *record = rx->at;
        if (VD_LIKELY(len <= SHORT_MAX && vd_shm_record_end(record, len) <= quick_until)) {
            if (taken++ > 0 && runs) { /* a lone message is quicker by itself */
                runs = link->handler->messages && take_run(shm, quick_until);
                if (runs)
                    continue;
            }
            rx->at = vd_shm_record_end(record, len);
            prefetch(record + VD_CACHE_LINE, rx->at);
            link->handler->message(link, record + VD_SHM_WORD, len, false);
            continue;
        }
        payload += take_record(shm, word);
        if (payload >= BATCH_PAYLOAD || rx->at >= batch_end || (rx->at <= record && wraps++ > 0))
            break;
        if (rx->at <= record)
            batch_end = rx->at + BATCH_BYTES;
        quick_until = quick_end(shm, batch_end);
    } while (!link->enough && peek(rx, &word));

    if (VD_UNLIKELY(shm->ended))
        return;
    __builtin_prefetch(rx->at); /* for the next poll, which may come before the answer does */
    return_space(shm);
    if (VD_UNLIKELY(rx->fenced_batches > 0) && --rx->fenced_batches == 0)
        atomic_store_explicit(&rx->area->bell, 0, memory_order_relaxed);
}

static VD_NOINLINE bool take_and_resume(struct vd_shm *shm, uint64_t word)
{
    take_batch(shm, word);
    if (VD_UNLIKELY(shm->tx.waiting))
        vd_shm_resume(shm);
    return true;
}

static VD_NOINLINE bool use_idle_time(struct vd_shm *shm)
{
    if (shm->tx.waiting)
        return vd_shm_resume(shm);
    vd_shm_warm(shm);
    return false;
}

bool vd_shm_poll(struct vd_poller *poller)
{
    struct vd_shm *shm = VD_CONTAINER(poller, struct vd_shm, poller);
    uint64_t word;
    if (peek(&shm->rx, &word))
        return take_and_resume(shm, word);
    return VD_UNLIKELY(shm->tx.waiting || shm->tx.warm_end) && use_idle_time(shm);
}

/* A peer that goes on writing gets one lap. */
void vd_shm_drain(struct vd_shm *shm)
{
    const uint64_t end = ring_position(&shm->rx) + VD_SHM_RING;
    for (uint64_t word; !shm->ended && ring_position(&shm->rx) <= end && peek(&shm->rx, &word);)
        take_and_resume(shm, word);
    if (shm->tx.waiting)
        vd_shm_resume(shm);
}

static bool barrier_agreed(const struct vd_shm *shm)
{
    return shm->ours.flags & shm->theirs.flags & VD_SHM_HELLO_BARRIER;
}

enum vd_doze vd_shm_doze(struct vd_poller *poller)
{
    struct vd_shm *shm = VD_CONTAINER(poller, struct vd_shm, poller);
    const bool unfenced = barrier_agreed(shm) && shm->rx.fenced_batches == 0;
    vd_shm_shut_fast_path(shm);
    shm->rx.fenced_batches = barrier_agreed(shm) ? FENCED_BATCHES : 0;
    atomic_store(&shm->rx.area->bell, VD_SHM_BELL_FENCE | VD_SHM_BELL_DATA | (shm->tx.waiting ? VD_SHM_BELL_SPACE : 0));
    atomic_thread_fence(memory_order_seq_cst); /* before the last look at the ring */
    return unfenced ? VD_DOZE_BARRIER : VD_DOZE_READY;
}

void vd_shm_rouse(struct vd_poller *poller)
{
    struct vd_shm *shm = VD_CONTAINER(poller, struct vd_shm, poller);
    shm->rx.fenced_batches = barrier_agreed(shm) ? FENCED_BATCHES : 0;
    atomic_store_explicit(&shm->rx.area->bell, VD_SHM_BELL_FENCE, memory_order_relaxed);
}
