/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Filling the bulk area, and giving its pages back when it rests.
 *
 * Between cores that share no cache, a line is fetched faster from memory than from the other core, so there the writer
 * stores past its cache: twice to three times the bandwidth, and half the latency at 4 KiB. Between neighbours that
 * would lose as much. The scheduler moves processes, so the distance is measured as we go.
 */
#include "link/shm/shm.h"

#include <sys/mman.h>
#include <unistd.h>

#define REST_MS 1000
#define REST_DOUBLINGS_MAX 5
#define SAMPLE_BYTES (128 * VD_KIB)
#define FAR_NS 85 /* neighbours take about 35 ns, and cores on different dies 120 */
#define HIT_NS 30
#define PAST_CACHE_MIN (3 * VD_KIB) /* in an exchange, whose next lines are warmed while it waits */
#define PAST_CACHE_MIN_STREAM VD_KIB
#define FULL_VOTE 8
#define VOTES_MAX (3 * FULL_VOTE)
#define SAMPLE_GAP_NS (10 * VD_NS_PER_US) /* a load that follows another closely may find the line prefetched */

/* Up to half of all samples find the line prefetched, whatever the distance, so a very quick one counts for little. */
static int vote_of(int64_t cost)
{
    return cost > FAR_NS ? FULL_VOTE : cost > HIT_NS ? -FULL_VOTE : -1;
}

/* Times a load from a line that the reader has written since our last look, less a load that hits. */
void vd_shm_measure_distance(struct vd_shm_tx *tx)
{
    struct vd_shm_distance *distance = &tx->distance;
    distance->next_sample = tx->bulk_used + SAMPLE_BYTES;
    const uint64_t start = vd_now();
    if (start - distance->sampled < SAMPLE_GAP_NS)
        return;
    distance->sampled = start;
    const uint64_t seen = atomic_load_explicit(&tx->area->beacon, memory_order_acquire);
    const uint64_t fetched = vd_now();
    const int64_t cost = (int64_t)(fetched - start) - (int64_t)(vd_now() - fetched);
    if (seen == distance->last_seen)
        return;
    distance->last_seen = seen;
    distance->votes += vote_of(cost);
    if (distance->votes <= 0 || distance->votes >= VOTES_MAX) {
        distance->far = distance->votes > 0;
        distance->votes = distance->far ? VOTES_MAX : 0;
    }
}

#ifdef __x86_64__
#include <emmintrin.h>

static void stream_lines(uint8_t *to, const uint8_t *from, size_t len)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < len; i += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(void *)(to + i), _mm_loadu_si128((const __m128i *)(const void *)(from + i)));
}

static bool fill_past_cache(struct vd_shm_tx *tx, uint8_t *to, const uint8_t *head, size_t head_len,
                            struct vd_cursor *data, size_t len)
{
    const size_t whole_lines = len - len % VD_CACHE_LINE;
    uint8_t line[VD_CACHE_LINE] = {0};
    if (tx->bulk_used >= tx->distance.next_sample)
        vd_shm_measure_distance(tx);
    if (!tx->distance.far || data->run < len || len < (vd_shm_streaming(tx) ? PAST_CACHE_MIN_STREAM : PAST_CACHE_MIN))
        return false;
    if (head_len > 0) {
        memcpy(line + VD_CACHE_LINE - head_len, head, head_len);
        stream_lines(to - VD_CACHE_LINE, line, VD_CACHE_LINE);
    }
    stream_lines(to, data->at, whole_lines);
    if (whole_lines < len) {
        memcpy(line, data->at + whole_lines, len - whole_lines);
        stream_lines(to + whole_lines, line, VD_CACHE_LINE);
    }
    _mm_sfence(); /* such stores are not ordered before the record's word otherwise */
    vd_cursor_skip(data, len);
    return true;
}
#endif

/* A new start costs page faults, so a connection that keeps coming back gets ever more time. */
static void await_rest(struct vd_shm *shm)
{
    const int ms = REST_MS << vd_min(shm->tx.rests, REST_DOUBLINGS_MAX);
    vd_timer_start(shm->link.worker, &shm->tx.bulk_timer, vd_deadline(ms));
}

/* The pages leave the reader's mapping too. Those of a thousand idle connections would take a gigabyte. */
static void release_if_at_rest(struct vd_timer *timer)
{
    struct vd_shm *shm = VD_CONTAINER(timer, struct vd_shm, tx.bulk_timer);
    struct vd_shm_tx *tx = &shm->tx;
    const uint64_t taken = atomic_load_explicit(&tx->area->bulk_taken, memory_order_acquire);
    if (tx->bulk_used != tx->bulk_seen || vd_round_up(taken, VD_CACHE_LINE) != tx->bulk_used) {
        tx->bulk_seen = tx->bulk_used;
        await_rest(shm);
        return;
    }
    tx->rests++;
    tx->bulk_carried = 0;
    uint8_t *first_page = (uint8_t *)vd_round_up((uintptr_t)tx->area->bulk, getpagesize());
    madvise(first_page, tx->area->bulk + VD_SHM_BULK - first_page, MADV_REMOVE);
}

bool vd_shm_fill_bulk(struct vd_shm *shm, uint8_t *to, const uint8_t *head, size_t head_len, struct vd_cursor *data,
                      size_t len)
{
    if (VD_UNLIKELY(!vd_timer_running(&shm->tx.bulk_timer))) {
        shm->tx.bulk_timer.fire = release_if_at_rest;
        await_rest(shm);
    }
#ifdef __x86_64__
    if (fill_past_cache(&shm->tx, to, head, head_len, data, len))
        return false;
#endif
    vd_copy(to - head_len, head, head_len);
    vd_cursor_read(data, to, len);
    return true;
}
