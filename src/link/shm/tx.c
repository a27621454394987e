/* SPDX-License-Identifier: BSD-2-Clause */
/* Sending: posted ops and responses go in pieces, and wait for room in their order. */
#include "link/shm/shm.h"

#include <errno.h>
#include <stdlib.h>

#define INLINE_MAX 512                /* a longer payload goes through the bulk area */
#define BLOCK_PIECE_MAX VD_MIB        /* bounds the time that one record takes its reader */
#define BULK_PIECE_MIN VD_SHM_MAX_NOW /* a message that is sent now is one piece */
#define BULK_PIECE_MAX (32 * VD_KIB)
#define SHORT_LAP (512 * VD_KIB)
#define LONG_STREAM (32 * VD_MIB)
#define WARM_MAX (8 * VD_KIB)
#define SLICE (2 * VD_MIB)               /* copied in one call, so that other links get their turn */
#define WRITABLE_SPACE (VD_SHM_RING / 4) /* a blocked sender resumes in bursts, not record by record */

/* An answer is likely, and ops that wait need polling. */
static void stay_awake(struct vd_shm *shm)
{
    if (shm->rx.area && !vd_poller_running(&shm->poller))
        vd_poller_start(shm->link.worker, &shm->poller);
}

bool vd_shm_has_unsent(const struct vd_shm *shm)
{
    const struct vd_shm_tx *tx = &shm->tx;
    return tx->response_count > 0 || !vd_list_empty(&tx->ops) || !vd_list_empty(&tx->lent);
}

static void note_waiting(struct vd_shm *shm)
{
    struct vd_shm_tx *tx = &shm->tx;
    tx->waiting = tx->wants_writable || vd_shm_has_unsent(shm);
    if (!vd_list_empty(&tx->ops))
        vd_shm_shut_fast_path(shm);
}

void *vd_shm_reserve(struct vd_link *link, size_t len)
{
    struct vd_shm *shm = vd_shm_of(link);
    if (shm->ended)
        return NULL;
    stay_awake(shm);
    if (vd_list_empty(&shm->tx.ops) && vd_shm_look_for_room(shm, len))
        return link->next;
    shm->tx.wants_writable = true;
    note_waiting(shm);
    return NULL;
}

/* Whether the reader has left the bulk area free up to the position @end. */
static bool bulk_is_free(struct vd_shm_tx *tx, uint64_t end)
{
    if (end - tx->bulk_taken > VD_SHM_BULK)
        tx->bulk_taken = vd_min(atomic_load_explicit(&tx->area->bulk_taken, memory_order_acquire), tx->bulk_used);
    return end - tx->bulk_taken <= VD_SHM_BULK;
}

/*
 * Where a piece of @span goes. Only a stream gains by the whole area, and only a long one enough to pay for faulting it
 * in. The others keep to its start, which also spares the cache when there are many peers.
 */
static uint64_t next_in_bulk(const struct vd_shm_tx *tx, size_t span)
{
    const size_t lap = vd_shm_streaming(tx) && tx->bulk_carried >= LONG_STREAM ? VD_SHM_BULK : SHORT_LAP;
    return tx->bulk_used % VD_SHM_BULK + span <= lap ? tx->bulk_used : vd_round_up(tx->bulk_used, VD_SHM_BULK);
}

/* For any message that is sent as one piece. */
static bool has_bulk_room(struct vd_shm_tx *tx)
{
    const size_t span = VD_LINK_HEAD + VD_SHM_MAX_NOW;
    return bulk_is_free(tx, next_in_bulk(tx, span) + span);
}

bool vd_shm_is_clear(struct vd_link *link)
{
    struct vd_shm *shm = vd_shm_of(link);
    if (!vd_shm_reserve(link, link->max_reserve))
        return false;
    if (has_bulk_room(&shm->tx))
        return true;
    shm->tx.wants_writable = true;
    note_waiting(shm);
    return false;
}

bool vd_shm_has_room(struct vd_shm *shm)
{
    stay_awake(shm);
    const bool fits = vd_shm_fits(shm, VD_SHM_PIECE);
    note_waiting(shm);
    return fits;
}

/* For writes only: a response that lay in a block could still be read after its region had gone. */
static bool place_in_block(struct vd_shm *shm, struct vd_cursor *data, struct vd_shm_piece *piece)
{
    struct vd_block block;
    if (data->run < VD_SHM_BLOCK_MIN || !vd_block_find(data->at, data->run, &block))
        return false;
    const int slot = vd_shm_export(shm, &block, false);
    if (slot < 0 || !vd_shm_fits(shm, VD_SHM_PIECE))
        return false;
    piece->place = VD_SHM_IN_BLOCK + slot;
    piece->offset = data->at - block.base;
    piece->len = vd_cursor_skip(data, vd_min(data->run, BLOCK_PIECE_MAX));
    return true;
}

/* A record with its payload in the ring or the bulk area; a send's first has the head too. */
struct load {
    const uint8_t *head;
    size_t head_len;
    struct vd_cursor *data;
    uint64_t whole;
};

static bool place_inline(struct vd_shm *shm, const struct load *load, struct vd_shm_piece *piece)
{
    if (!vd_shm_fits(shm, VD_SHM_PIECE + load->head_len + load->data->left))
        return false;
    vd_copy(shm->link.next + VD_SHM_PIECE, load->head, load->head_len);
    piece->place = VD_SHM_INLINE;
    piece->len =
        load->head_len + vd_cursor_read(load->data, shm->link.next + VD_SHM_PIECE + load->head_len, INLINE_MAX);
    return true;
}

/*
 * Several pieces to a message let the reader copy out while we still copy in, which a stream does anyway. Payload
 * starts a cache line.
 */
static bool send_by_bulk(struct vd_shm *shm, enum vd_shm_kind kind, const struct load *load, struct vd_shm_piece *piece)
{
    struct vd_shm_tx *tx = &shm->tx;
    const size_t quarter = vd_max(vd_round_up(load->whole / 4, VD_CACHE_LINE), BULK_PIECE_MIN);
    const size_t size = vd_shm_streaming(tx) ? BULK_PIECE_MAX : vd_min(quarter, BULK_PIECE_MAX);
    const size_t len = load->data->left < size + size / 2 ? load->data->left : size;
    const size_t lead = vd_round_up(load->head_len, VD_CACHE_LINE);
    const size_t span = lead + vd_round_up(len, VD_CACHE_LINE);
    const uint64_t start = next_in_bulk(tx, span);
    if (!bulk_is_free(tx, start + span) || !vd_shm_fits(shm, VD_SHM_PIECE))
        return false;
    piece->place = VD_SHM_IN_BULK;
    piece->offset = start + lead - load->head_len;
    piece->len = load->head_len + len;
    tx->bulk_used = start + span;
    tx->bulk_carried += span;
    const bool cached =
        vd_shm_fill_bulk(shm, tx->area->bulk + start % VD_SHM_BULK + lead, load->head, load->head_len, load->data, len);
    vd_shm_write_piece(shm, kind, piece);
    if (cached && load->data->left == 0) {
        const size_t at = tx->bulk_used % VD_SHM_BULK;
        tx->warm = tx->area->bulk + at;
        tx->warm_end = tx->warm + vd_min(vd_min(span, WARM_MAX), VD_SHM_BULK - at);
    }
    return true;
}

/* Writes the next piece, and completes *@piece. Returns false if it must wait. */
static bool send_piece(struct vd_shm *shm, enum vd_shm_kind kind, const struct load *load, struct vd_shm_piece *piece)
{
    if (load->data->left <= INLINE_MAX) {
        if (!place_inline(shm, load, piece))
            return false;
    } else if (kind != VD_SHM_WRITE || !place_in_block(shm, load->data, piece)) {
        return send_by_bulk(shm, kind, load, piece);
    }
    vd_shm_write_piece(shm, kind, piece);
    return true;
}

bool vd_shm_send_now(struct vd_link *link, const uint8_t *head, size_t head_len, const void *buf, size_t len)
{
    struct vd_shm *shm = vd_shm_of(link);
    struct vd_cursor data = vd_cursor_flat(buf, len);
    struct vd_shm_piece piece = {.remaining = head_len + len};
    if (shm->ended || !vd_list_empty(&shm->tx.ops))
        return false;
    stay_awake(shm);
    return send_piece(shm, VD_SHM_SEND, &(struct load){head, head_len, &data, len}, &piece);
}

/* What an op's scratch words hold. */
enum { SENT, LENT_UNTIL };

static bool send_read_request(struct vd_shm *shm, const struct vd_link_op *op)
{
    if (shm->tx.read_count == VD_SHM_READS || !vd_shm_fits(shm, VD_SHM_PIECE))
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
    const uint64_t slice_end = shm->tx.bulk_used + SLICE;
    do {
        const uint64_t sent = op->scratch[SENT];
        const struct load load = {op->head, kind == VD_SHM_SEND && sent == 0 ? op->head_len : 0, &op->data,
                                  sent + op->data.left};
        struct vd_shm_piece piece = {.key = op->key,
                                     .addr = kind == VD_SHM_WRITE ? op->addr + sent : 0,
                                     .remaining = load.head_len + op->data.left};
        if (shm->tx.bulk_used >= slice_end || !send_piece(shm, kind, &load, &piece))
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
        const bool sent =
            send_piece(shm, VD_SHM_RESPONSE, &(struct load){.data = &data, .whole = read->remaining}, &piece);
        if (read->remaining > 0)
            vd_link_release(read->key);
        if (!sent)
            return;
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
    for (struct vd_link_op *op; (op = first_op(shm, &tx->lent)) && op->scratch[LENT_UNTIL] <= vd_shm_taken(shm);) {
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
    if (tx->wants_writable && vd_list_empty(&tx->ops) && has_bulk_room(tx) &&
        vd_shm_written(shm) - vd_shm_taken(shm) <= VD_SHM_RING - WRITABLE_SPACE) {
        tx->wants_writable = false;
        note_waiting(shm);
        shm->link.handler->writable(&shm->link);
        worked = true;
    }
    vd_shm_try_close(shm);
    return worked || vd_shm_written(shm) != before;
}
