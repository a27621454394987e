/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The newest plain receives, in the order posted, which is usually the order in which messages take them. In an array
 * they are posted and taken at twice the speed of objects in a list. All that the matcher has is older than these.
 */
#ifndef VD_VI_LINEUP_H
#define VD_VI_LINEUP_H

#include "base/pool.h"
#include "vi/match.h"

struct vd_receive;

/* A receive into one flat buffer, with no flag but VD_TAGGED. */
struct vd_plain {
    uint8_t *buf;
    size_t len;
    void *context;
    struct vd_pattern pattern;
};

/* Zero it and call vd_lineup_init(). */
struct vd_lineup {
    struct vd_plain *first, *next; /* in a ring */
    struct vd_plain *slots, *slots_end;
    size_t count;
    size_t limit;           /* the objects in `reserve`; there are at least as many slots */
    struct vd_pool reserve; /* an object for each receive, so that handing one to the matcher cannot fail */
    unsigned flags;         /* VD_TAGGED or 0 */
};

VD_INLINE struct vd_plain *vd_lineup_after(const struct vd_lineup *lineup, struct vd_plain *plain)
{
    return VD_LIKELY(plain + 1 != lineup->slots_end) ? plain + 1 : lineup->slots;
}

VD_INLINE bool vd_lineup_has_room(const struct vd_lineup *lineup)
{
    return lineup->count < lineup->limit;
}

VD_INLINE void vd_lineup_add(struct vd_lineup *lineup, struct vd_plain plain)
{
    struct vd_plain *slot = lineup->next;
    lineup->next = vd_lineup_after(lineup, slot);
    lineup->count++;
    *slot = plain;
}

/* The first receive, if a message fits it and nothing in @matcher is ahead of it, or else NULL. */
VD_INLINE struct vd_plain *vd_lineup_first(const struct vd_lineup *lineup, const struct vd_matcher *matcher,
                                           uint64_t source, uint64_t tag)
{
    return lineup->count > 0 && vd_match_none_posted(matcher) && vd_pattern_fits(&lineup->first->pattern, source, tag)
               ? lineup->first
               : NULL;
}

/* Removes the first @count, which lie before the ring's end. */
VD_INLINE void vd_lineup_drop(struct vd_lineup *lineup, size_t count)
{
    lineup->first = vd_lineup_after(lineup, lineup->first + count - 1);
    lineup->count -= count;
}

void vd_lineup_init(struct vd_lineup *lineup, unsigned flags);
/* Posts any receive: here if it is plain, and otherwise in @matcher, behind all that were here. */
void vd_lineup_post(struct vd_lineup *lineup, struct vd_matcher *matcher, struct vd_receive *receive);
/* Like vd_match_find_posted(), over both. What it finds is then in @matcher. */
struct vd_posted *vd_lineup_find(struct vd_lineup *lineup, struct vd_matcher *matcher, uint64_t source, uint64_t tag,
                                 bool *indexed);
/* Hands every receive to @matcher. */
void vd_lineup_spill(struct vd_lineup *lineup, struct vd_matcher *matcher);
/* Gives @pool the objects that no receive needs. */
void vd_lineup_trim(struct vd_lineup *lineup, struct vd_pool *pool);
/* Call it once the lineup is spilled and trimmed. */
void vd_lineup_free(struct vd_lineup *lineup);

#endif
