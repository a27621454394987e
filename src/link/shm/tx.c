/* SPDX-License-Identifier: BSD-2-Clause */
/* Writing the ring: small messages in place, and posted ops in pieces. */
#include "link/shm/shm.h"

#include <errno.h>
#include <stdlib.h>

#define PIECE sizeof(struct vd_shm_piece)
#define INLINE_MAX 512         /* a longer payload goes through the bulk area */
#define BLOCK_MIN (8 * VD_KIB) /* from here on, one copy out of a block is worth waiting for */
#define BLOCK_PIECE_MAX VD_MIB /* bounds the time that one record takes its reader */
#define BULK_PIECE_MIN 1024
#define BULK_PIECE_MAX (16 * VD_KIB)
#define SLICE (2 * VD_MIB)               /* copied in one call, so that other links get their turn */
#define WRITABLE_SPACE (VD_SHM_RING / 4) /* a blocked sender resumes in bursts, not record by record */

static uint8_t *head(const struct vd_shm *shm)
{
    return shm->link.next - VD_SHM_WORD;
}

VD_INLINE void move_head(struct vd_shm *shm, uint8_t *to)
{
    const intptr_t room = (intptr_t)shm->tx.stop - (intptr_t)to - VD_SHM_WORD;
    shm->link.next = to + VD_SHM_WORD;
    shm->link.room = room > 0 ? room : 0;
}

VD_INLINE void publish(struct vd_shm *shm, uint64_t word, uint8_t *next)
{
    uint8_t *record = head(shm);
    atomic_store_explicit(vd_shm_word_at(next), 0, memory_order_relaxed);
    atomic_store_explicit(vd_shm_word_at(record), word, memory_order_release);
    move_head(shm, next);
    vd_shm_notify(shm, VD_SHM_BELL_DATA);
}

void vd_shm_commit(struct vd_link *link, size_t len, bool urgent)
{
    (void)urgent;
    struct vd_shm *shm = vd_shm_of(link);
    publish(shm, vd_shm_word(VD_SHM_MESSAGE, len), vd_shm_record_end(head(shm), len));
}

/* Ring bytes that the reader has taken, as far as it can have. */
static uint64_t ring_taken(const struct vd_shm *shm)
{
    return vd_min(atomic_load_explicit(&shm->tx.area->ring_taken, memory_order_acquire), vd_shm_written(shm));
}

/* Sets `stop`, leaving a line beyond it for the next record's word or for a wrap. Returns whether @len fits. */
static bool look_for_room(struct vd_shm *shm, size_t len)
{
    struct vd_shm_tx *tx = &shm->tx;
    uint8_t *ring = tx->area->ring;
    const uint64_t free_until = (ring_taken(shm) & ~(uint64_t)(VD_CACHE_LINE - 1)) + VD_SHM_RING - VD_CACHE_LINE;
    if (vd_shm_record_end(head(shm), len) > ring + VD_SHM_RING - VD_CACHE_LINE) {
        if (free_until < tx->lap + VD_SHM_RING)
            return false;
        tx->lap += VD_SHM_RING;
        vd_shm_shut_fast_path(shm);
        publish(shm, vd_shm_word(VD_SHM_WRAP, 0), ring);
    }
    tx->stop = ring + vd_min(free_until - vd_min(free_until, tx->lap), VD_SHM_RING - VD_CACHE_LINE);
    move_head(shm, head(shm));
    return vd_shm_record_end(head(shm), len) <= tx->stop;
}

static bool has_room(struct vd_shm *shm, size_t len)
{
    return len < shm->link.room || look_for_room(shm, len);
}

/* An answer is likely, and ops that wait need polling. */
static void stay_awake(struct vd_shm *shm)
{
    if (shm->rx.area && !vd_poller_running(&shm->poller))
        vd_poller_start(shm->link.worker, &shm->poller);
}

static bool has_unsent(const struct vd_shm *shm)
{
    const struct vd_shm_tx *tx = &shm->tx;
    return tx->response_count > 0 || !vd_list_empty(&tx->ops) || !vd_list_empty(&tx->lent) ||
           (shm->closing && tx->response_lent_until > 0 && tx->response_lent_until > ring_taken(shm));
}

static void note_waiting(struct vd_shm *shm)
{
    struct vd_shm_tx *tx = &shm->tx;
    tx->waiting = tx->wants_writable || has_unsent(shm);
    if (!vd_list_empty(&tx->ops))
        vd_shm_shut_fast_path(shm);
}

bool vd_shm_all_sent(struct vd_shm *shm)
{
    if (!has_unsent(shm))
        return true;
    stay_awake(shm);
    shm->tx.waiting = true;
    return false;
}

void *vd_shm_reserve(struct vd_link *link, size_t len)
{
    struct vd_shm *shm = vd_shm_of(link);
    if (shm->ended)
        return NULL;
    stay_awake(shm);
    if (vd_list_empty(&shm->tx.ops) && look_for_room(shm, len))
        return link->next;
    shm->tx.wants_writable = true;
    note_waiting(shm);
    return NULL;
}

void vd_shm_write_piece(struct vd_shm *shm, enum vd_shm_kind kind, const struct vd_shm_piece *piece)
{
    const size_t len = PIECE + (piece->place == VD_SHM_INLINE ? piece->len : 0);
    memcpy(shm->link.next, piece, PIECE);
    publish(shm, vd_shm_word(kind, len), vd_shm_record_end(head(shm), len));
}

bool vd_shm_has_room(struct vd_shm *shm)
{
    stay_awake(shm);
    const bool fits = has_room(shm, PIECE);
    note_waiting(shm);
    return fits;
}

static bool place_in_block(struct vd_shm *shm, struct vd_cursor *data, struct vd_shm_piece *piece)
{
    struct vd_block block;
    if (data->run < BLOCK_MIN || !vd_block_find(data->at, data->run, &block))
        return false;
    const int slot = vd_shm_export(shm, &block, false);
    if (slot < 0 || !has_room(shm, PIECE))
        return false;
    piece->place = VD_SHM_IN_BLOCK + slot;
    piece->offset = data->at - block.base;
    piece->len = vd_cursor_skip(data, vd_min(data->run, BLOCK_PIECE_MAX));
    return true;
}

/* Several pieces to a message let the reader copy out while we still copy in. */
static bool place_in_bulk(struct vd_shm *shm, struct vd_cursor *data, uint64_t whole, struct vd_shm_piece *piece)
{
    struct vd_shm_tx *tx = &shm->tx;
    const size_t at = tx->bulk_used % VD_SHM_BULK;
    const size_t size = vd_min(vd_max(vd_round_up(whole / 4, VD_CACHE_LINE), BULK_PIECE_MIN), BULK_PIECE_MAX);
    const size_t len = vd_min(vd_min(data->left, size), VD_SHM_BULK - at);
    const uint64_t end = tx->bulk_used + vd_round_up(len, VD_CACHE_LINE);
    if (end - tx->bulk_taken > VD_SHM_BULK) {
        tx->bulk_taken = vd_min(atomic_load_explicit(&tx->area->bulk_taken, memory_order_acquire), tx->bulk_used);
        if (end - tx->bulk_taken > VD_SHM_BULK)
            return false;
    }
    if (!has_room(shm, PIECE))
        return false;
    piece->place = VD_SHM_IN_BULK;
    piece->offset = tx->bulk_used;
    piece->len = vd_cursor_read(data, tx->area->bulk + at, len);
    tx->bulk_used = end;
    return true;
}

/* Writes the next piece of @data, of @whole bytes at first, and completes *@piece. Returns false if it must wait. */
static bool send_piece(struct vd_shm *shm, enum vd_shm_kind kind, struct vd_cursor *data, uint64_t whole,
                       struct vd_shm_piece *piece)
{
    if (data->left <= INLINE_MAX) {
        if (!has_room(shm, PIECE + data->left))
            return false;
        piece->place = VD_SHM_INLINE;
        piece->len = vd_cursor_read(data, shm->link.next + PIECE, data->left);
    } else if ((kind == VD_SHM_SEND || !place_in_block(shm, data, piece)) && !place_in_bulk(shm, data, whole, piece)) {
        return false;
    }
    vd_shm_write_piece(shm, kind, piece);
    return true;
}

/* What an op's scratch words hold. */
enum { SENT, LENT_UNTIL };

/* The first piece is inline, so that the reader finds the header and can pick a sink while we copy the rest. */
static bool send_head(struct vd_shm *shm, struct vd_link_op *op)
{
    const size_t lead = vd_min(op->data.left, op->data.left <= INLINE_MAX ? INLINE_MAX : VD_LINK_HEAD);
    const struct vd_shm_piece piece = {
        .key = op->key, .remaining = op->head_len + op->data.left, .len = op->head_len + lead};
    if (!has_room(shm, PIECE + piece.len))
        return false;
    memcpy(shm->link.next + PIECE, op->head, op->head_len);
    vd_cursor_read(&op->data, shm->link.next + PIECE + op->head_len, lead);
    vd_shm_write_piece(shm, VD_SHM_SEND, &piece);
    op->scratch[SENT] = piece.len;
    return true;
}

static bool send_read_request(struct vd_shm *shm, const struct vd_link_op *op)
{
    if (shm->tx.read_count == VD_SHM_READS || !has_room(shm, PIECE))
        return false;
    shm->tx.read_count++;
    vd_shm_write_piece(shm, VD_SHM_READ,
                       &(struct vd_shm_piece){.key = op->key, .addr = op->addr, .remaining = op->data.left});
    return true;
}

/* Writes as much of @op as fits, and at most a slice. Returns whether that was all. */
static bool send_op(struct vd_shm *shm, struct vd_link_op *op)
{
    if (op->verb == VD_LINK_READ)
        return send_read_request(shm, op);
    const enum vd_shm_kind kind = op->verb == VD_LINK_SEND ? VD_SHM_SEND : VD_SHM_WRITE;
    if (kind == VD_SHM_SEND && op->scratch[SENT] == 0) {
        if (!send_head(shm, op))
            return false;
        if (op->data.left == 0)
            return true;
    }
    const uint64_t slice_end = shm->tx.bulk_used + SLICE;
    do {
        struct vd_shm_piece piece = {.key = op->key, .addr = op->addr + op->scratch[SENT], .remaining = op->data.left};
        if (shm->tx.bulk_used >= slice_end ||
            !send_piece(shm, kind, &op->data, op->scratch[SENT] + op->data.left, &piece))
            return false;
        op->scratch[SENT] += piece.len;
        if (piece.place >= VD_SHM_IN_BLOCK)
            op->scratch[LENT_UNTIL] = vd_shm_written(shm);
    } while (op->data.left > 0);
    return true;
}

/* Files an op that is all in the ring. Returns whether it is done. */
static bool file_op(struct vd_shm_tx *tx, struct vd_link_op *op)
{
    if (op->verb == VD_LINK_READ)
        vd_list_append(&tx->reads, &op->node);
    else if (op->scratch[LENT_UNTIL] != 0 || !vd_list_empty(&tx->lent))
        vd_list_append(&tx->lent, &op->node);
    else
        return true;
    return false;
}

bool vd_shm_post(struct vd_link *link, struct vd_link_op *op)
{
    struct vd_shm *shm = vd_shm_of(link);
    bool done = false;
    if (shm->ended)
        return false;
    stay_awake(shm);
    op->scratch[SENT] = op->scratch[LENT_UNTIL] = 0;
    if (vd_list_empty(&shm->tx.ops) && send_op(shm, op))
        done = file_op(&shm->tx, op);
    else
        vd_list_append(&shm->tx.ops, &op->node);
    note_waiting(shm);
    return done;
}

/* The key is checked for each piece: the region may go at any time. */
static void send_responses(struct vd_shm *shm)
{
    struct vd_shm_tx *tx = &shm->tx;
    const uint64_t slice_end = tx->bulk_used + SLICE;
    while (tx->response_count > 0 && tx->bulk_used < slice_end) {
        struct vd_shm_read *read = &tx->responses[tx->response_first];
        struct vd_shm_piece piece = {.remaining = read->remaining};
        struct vd_cursor data = {0};
        if (read->remaining > 0 &&
            vd_link_acquire(&shm->link, read->key, read->addr, read->remaining, VD_REMOTE_READ, &data) != 0) {
            vd_shm_refuse(shm, VD_REMOTE_READ);
            return;
        }
        const bool sent = send_piece(shm, VD_SHM_RESPONSE, &data, read->remaining, &piece);
        if (read->remaining > 0)
            vd_link_release(read->key);
        if (!sent)
            return;
        if (piece.place >= VD_SHM_IN_BLOCK)
            tx->response_lent_until = vd_shm_written(shm);
        read->addr += piece.len;
        read->remaining -= piece.len;
        if (read->remaining == 0) {
            tx->response_first = (tx->response_first + 1) % VD_SHM_READS;
            tx->response_count--;
        }
    }
}

void vd_shm_queue_response(struct vd_shm *shm, const struct vd_shm_piece *request)
{
    struct vd_shm_tx *tx = &shm->tx;
    if (!tx->responses)
        tx->responses = malloc(VD_SHM_READS * sizeof(*tx->responses));
    if (!tx->responses) {
        vd_shm_end(shm, -ENOMEM, "out of memory");
    } else if (tx->response_count == VD_SHM_READS) {
        vd_shm_end(shm, -EPROTO, "the peer has too many reads outstanding");
    } else {
        tx->responses[(tx->response_first + tx->response_count++) % VD_SHM_READS] =
            (struct vd_shm_read){request->key, request->addr, request->remaining};
        send_responses(shm);
        note_waiting(shm);
    }
}

static struct vd_link_op *first_op(const struct vd_shm *shm, const struct vd_node *list)
{
    return shm->ended || vd_list_empty(list) ? NULL : VD_CONTAINER(list->next, struct vd_link_op, node);
}

/* The upcall may send, and must not overtake the ops that still wait. */
static void finish_op(struct vd_shm *shm, struct vd_link_op *op)
{
    note_waiting(shm);
    op->done(op);
}

bool vd_shm_resume(struct vd_shm *shm)
{
    struct vd_shm_tx *tx = &shm->tx;
    const uint64_t before = vd_shm_written(shm);
    bool worked = false;
    send_responses(shm);
    for (struct vd_link_op *op; (op = first_op(shm, &tx->lent)) && op->scratch[LENT_UNTIL] <= ring_taken(shm);) {
        vd_list_remove(&op->node);
        finish_op(shm, op);
        worked = true;
    }
    for (struct vd_link_op *op; (op = first_op(shm, &tx->ops)) && send_op(shm, op);) {
        vd_list_remove(&op->node);
        if (file_op(tx, op))
            finish_op(shm, op);
    }
    if (shm->ended)
        return true;
    note_waiting(shm);
    if (tx->wants_writable && vd_list_empty(&tx->ops) &&
        vd_shm_written(shm) - ring_taken(shm) <= VD_SHM_RING - WRITABLE_SPACE) {
        tx->wants_writable = false;
        note_waiting(shm);
        shm->link.handler->writable(&shm->link);
        worked = true;
    }
    vd_shm_try_close(shm);
    return worked || vd_shm_written(shm) != before;
}
