/* SPDX-License-Identifier: BSD-2-Clause */
/* Things by discriminator, so that matching thousands of connects costs no more for each than matching one. */
#ifndef VD_VI_CM_INDEX_H
#define VD_VI_CM_INDEX_H

#include "vi/cm/wire.h"

struct vd_index_group;

/* Zero it. It holds no memory while it is empty. */
struct vd_index {
    struct vd_index_group *groups;
};

/* Lives inside the thing. */
struct vd_index_slot {
    struct vd_node node;
    struct vd_index_group *group;
};

/* Returns 0 or -ENOMEM. */
int vd_index_add(struct vd_index *index, const struct vd_name *name, struct vd_index_slot *slot);
void vd_index_remove(struct vd_index *index, struct vd_index_slot *slot);

/* Walk the slots with one name, oldest first. Each returns NULL at the end. */
struct vd_index_slot *vd_index_first(const struct vd_index *index, const struct vd_name *name);
struct vd_index_slot *vd_index_next(const struct vd_index_slot *slot);

#endif
