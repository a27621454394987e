/* SPDX-License-Identifier: BSD-2-Clause */
/* Small numbers that stand for a connection's operations in packets, so that a peer never names a pointer. */
#ifndef VD_VI_IDS_H
#define VD_VI_IDS_H

#include <stdint.h>

/* Zero it. */
struct vd_ids {
    struct vd_id_slot {
        void *object;
        uint32_t next_free;
    } * slots;
    uint32_t capacity, used, first_free;
};

/* Returns the id, or 0 if memory is short. */
uint32_t vd_ids_add(struct vd_ids *ids, void *object);
/* Harmless for 0. */
void vd_ids_remove(struct vd_ids *ids, uint32_t id);
void vd_ids_clear(struct vd_ids *ids);

static inline void *vd_ids_find(const struct vd_ids *ids, uint32_t id)
{
    return id - 1 < ids->used ? ids->slots[id - 1].object : 0;
}

#endif
