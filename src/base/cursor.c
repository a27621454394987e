/* SPDX-License-Identifier: BSD-2-Clause */
/* Copying through scattered buffers. */
#include "base/cursor.h"

#include <stdatomic.h>

#define ORDERED_TAIL 64 /* programs spin on a flag, a word or a small trailer: all fit in this */

static void find_next_piece(struct vd_cursor *cursor)
{
    while (cursor->run == 0 && cursor->left > 0) {
        cursor->at = cursor->rest->iov_base;
        cursor->run = vd_min(cursor->rest->iov_len, cursor->left);
        cursor->rest++;
    }
}

/* Moves past up to @len bytes of the current piece, and describes them. */
static struct iovec next_run(struct vd_cursor *cursor, size_t len)
{
    const struct iovec run = {cursor->at, vd_min(len, cursor->run)};
    cursor->at += run.iov_len;
    cursor->run -= run.iov_len;
    cursor->left -= run.iov_len;
    find_next_piece(cursor);
    return run;
}

struct vd_cursor vd_cursor_over(const struct iovec *iov, size_t len)
{
    struct vd_cursor cursor = {.left = len, .rest = iov};
    find_next_piece(&cursor);
    return cursor;
}

size_t vd_cursor_skip(struct vd_cursor *cursor, size_t len)
{
    len = vd_min(len, cursor->left);
    for (size_t done = 0; done < len;)
        done += next_run(cursor, len - done).iov_len;
    return len;
}

size_t vd_cursor_read(struct vd_cursor *cursor, void *to, size_t len)
{
    len = vd_min(len, cursor->left);
    for (size_t done = 0; done < len;) {
        const struct iovec run = next_run(cursor, len - done);
        vd_copy((uint8_t *)to + done, run.iov_base, run.iov_len);
        done += run.iov_len;
    }
    return len;
}

size_t vd_cursor_write(struct vd_cursor *cursor, const void *from, size_t len)
{
    len = vd_min(len, cursor->left);
    for (size_t done = 0; done < len;) {
        const struct iovec run = next_run(cursor, len - done);
        vd_copy(run.iov_base, (const uint8_t *)from + done, run.iov_len);
        done += run.iov_len;
    }
    return len;
}

/* memcpy() stores in any order, so the tail goes in rising order, by aligned words where it can. */
static void store_in_order(uint8_t *to, const uint8_t *from, size_t len)
{
    for (size_t i = 0; i < len;) {
        if (len - i >= sizeof(uint64_t) && (uintptr_t)(to + i) % sizeof(uint64_t) == 0) {
            uint64_t word;
            memcpy(&word, from + i, sizeof(word));
            atomic_store_explicit((_Atomic uint64_t *)(void *)(to + i), word, memory_order_release);
            i += sizeof(word);
        } else {
            atomic_store_explicit((_Atomic uint8_t *)(to + i), from[i], memory_order_release);
            i++;
        }
    }
}

size_t vd_cursor_write_ordered(struct vd_cursor *cursor, const void *from, size_t len)
{
    len = vd_min(len, cursor->left);
    size_t done = vd_cursor_write(cursor, from, len - vd_min(len, ORDERED_TAIL));
    while (done < len) {
        const struct iovec run = next_run(cursor, len - done);
        store_in_order(run.iov_base, (const uint8_t *)from + done, run.iov_len);
        done += run.iov_len;
    }
    return len;
}

size_t vd_cursor_take(struct vd_cursor *cursor, size_t *len, struct iovec *out, size_t max)
{
    const size_t wanted = vd_min(*len, cursor->left);
    size_t count = 0;
    for (*len = 0; *len < wanted && count < max; count++) {
        out[count] = next_run(cursor, wanted - *len);
        *len += out[count].iov_len;
    }
    return count;
}

#ifdef __x86_64__
#define COPY_AHEAD 1024
#define WRITE_AHEAD 512 /* stores wait for their lines one by one: this gains a quarter where a peer has them */

/*
 * The C library would use `rep movsb`, which on AMD runs at half this speed when the lines come from another core or
 * the buffers are not aligned alike.
 */
__attribute__((target("avx2"))) static void copy_lines(uint8_t *to, const uint8_t *from, size_t len)
{
    typedef uint8_t half_line __attribute__((vector_size(VD_CACHE_LINE / 2), aligned(1), may_alias));
#pragma GCC unroll 2
    for (size_t done = 0; done + VD_CACHE_LINE < len; done += VD_CACHE_LINE) {
        const half_line *source = (const half_line *)(from + done);
        half_line *target = (half_line *)(to + done);
        if (done + COPY_AHEAD < len) /* lines beyond the end may be ones that the peer is writing */
            __builtin_prefetch(from + done + COPY_AHEAD);
        if (done + WRITE_AHEAD < len)
            vd_prefetch_to_write(to + done + WRITE_AHEAD);
        target[0] = source[0];
        target[1] = source[1];
    }
    memcpy(to + len - VD_CACHE_LINE, from + len - VD_CACHE_LINE, VD_CACHE_LINE);
}
#endif

void vd_copy_long(uint8_t *to, const uint8_t *from, size_t len)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        copy_lines(to, from, len);
        return;
    }
#endif
    memcpy(to, from, len);
}
