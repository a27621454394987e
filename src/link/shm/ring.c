/* SPDX-License-Identifier: BSD-2-Clause */
/* Writing records: finding room in the ring, and publishing them. */
#include "link/shm/shm.h"

/*
 * A stream of small messages asks for its lines this far ahead, which nearly triples its rate between distant cores.
 * An exchange must not: the reader's look at the next record would then miss.
 */
#define STREAM_AFTER 4
#define STREAM_AHEAD (8 * VD_CACHE_LINE)
#define WARM_LINES 16 /* in one poll, which an answer may be waiting behind */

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
    if (VD_UNLIKELY(shm->tx.clear_ahead))
        atomic_store_explicit(vd_shm_word_at(next), 0, memory_order_relaxed);
    atomic_store_explicit(vd_shm_word_at(record), shm->tx.stamp | word, memory_order_release);
    move_head(shm, next);
    vd_shm_notify(shm, VD_SHM_BELL_DATA);
}

/*
 * The top byte first: one byte always comes straight from the store that wrote it, while a wider load may have to wait
 * for that store to reach the cache, and the reader would take the line back before the record was published.
 */
static bool looks_stamped(uint8_t *slot, uint64_t stamp)
{
    return *(volatile uint8_t *)&slot[VD_SHM_WORD - 1] == stamp >> 56 &&
           !((atomic_load_explicit(vd_shm_word_at(slot), memory_order_relaxed) ^ stamp) & VD_SHM_STAMP_BITS);
}

/* A record of several slots: notes whether any of them would pass for a record of the next lap. */
static VD_NOINLINE void publish_long(struct vd_shm *shm, enum vd_shm_kind kind, size_t len)
{
    struct vd_shm_tx *tx = &shm->tx;
    uint8_t *const record = head(shm);
    uint8_t *const next = vd_shm_record_end(record, len);
    const uint64_t next_stamp = tx->stamp ^ VD_SHM_STAMP_BITS;
    uint8_t *slot = record + VD_SHM_SLOT;
    for (; slot <= record + len; slot += VD_SHM_SLOT)
        if (VD_UNLIKELY(looks_stamped(slot, next_stamp)))
            tx->clear_next_lap = true;
    for (; slot < next; slot += VD_SHM_SLOT)
        slot[VD_SHM_WORD - 1] = 0; /* beyond the payload: the top of an old stamp */
    publish(shm, vd_shm_word(kind, len), next);

    const bool streaming = ++tx->unanswered > STREAM_AFTER;
    const size_t size = next - record;
    uint8_t *const from = next + (streaming ? STREAM_AHEAD : VD_CACHE_LINE);
    tx->warm = from;
    tx->warm_end = streaming ? from + size : next + size;
    if (tx->warm_end > tx->stop)
        tx->warm_end = NULL;
    else if (streaming)
        vd_shm_warm(shm);
}

void vd_shm_commit(struct vd_link *link, size_t len, bool urgent)
{
    (void)urgent;
    struct vd_shm *shm = vd_shm_of(link);
    uint8_t *next = head(shm) + VD_SHM_SLOT;
    if (VD_UNLIKELY(len > VD_SHM_SLOT - VD_SHM_WORD)) {
        publish_long(shm, VD_SHM_MESSAGE, len);
        return;
    }
    if (++shm->tx.unanswered > STREAM_AFTER && next + STREAM_AHEAD < shm->tx.stop)
        vd_shm_prefetch_to_write(next + STREAM_AHEAD);
    publish(shm, vd_shm_word(VD_SHM_MESSAGE, len), next);
}

void vd_shm_write_piece(struct vd_shm *shm, enum vd_shm_kind kind, const struct vd_shm_piece *piece)
{
    memcpy(shm->link.next, piece, sizeof(*piece));
    publish_long(shm, kind, sizeof(*piece) + (piece->place == VD_SHM_INLINE ? piece->len : 0));
}

void vd_shm_warm(struct vd_shm *shm)
{
    struct vd_shm_tx *tx = &shm->tx;
    uint8_t *line = tx->warm;
    for (int i = 0; i < WARM_LINES && line < tx->warm_end; i++, line += VD_CACHE_LINE)
        vd_shm_prefetch_to_write(line);
    tx->warm = line;
    if (line >= tx->warm_end)
        tx->warm_end = NULL;
}

/* Every slot gets a new first word on every lap, so that two stamps are enough. */
static void wrap(struct vd_shm *shm)
{
    struct vd_shm_tx *tx = &shm->tx;
    uint8_t *ring = tx->area->ring;
    for (uint8_t *slot = head(shm) + VD_SHM_SLOT; slot < ring + VD_SHM_RING; slot += VD_SHM_SLOT)
        atomic_store_explicit(vd_shm_word_at(slot), 0, memory_order_relaxed);
    vd_shm_shut_fast_path(shm);
    publish(shm, vd_shm_word(VD_SHM_WRAP, 0), ring);
    tx->lap += VD_SHM_RING;
    tx->stamp ^= VD_SHM_STAMP_BITS;
    tx->clear_ahead = tx->clear_next_lap;
    tx->clear_next_lap = false;
}

uint64_t vd_shm_taken(const struct vd_shm *shm)
{
    return vd_min(atomic_load_explicit(&shm->tx.area->ring_taken, memory_order_acquire), vd_shm_written(shm));
}

/* `stop` leaves a line beyond it, for the next record's word or for a wrap. */
bool vd_shm_look_for_room(struct vd_shm *shm, size_t len)
{
    struct vd_shm_tx *tx = &shm->tx;
    uint8_t *ring = tx->area->ring;
    const uint64_t free_until = (vd_shm_taken(shm) & ~(uint64_t)(VD_CACHE_LINE - 1)) + VD_SHM_RING - VD_CACHE_LINE;
    if (vd_shm_record_end(head(shm), len) > ring + VD_SHM_RING - VD_CACHE_LINE) {
        if (free_until < tx->lap + VD_SHM_RING)
            return false;
        wrap(shm);
    }
    tx->stop = ring + vd_min(free_until - vd_min(free_until, tx->lap), VD_SHM_RING - VD_CACHE_LINE);
    move_head(shm, head(shm));
    return vd_shm_record_end(head(shm), len) <= tx->stop;
}
