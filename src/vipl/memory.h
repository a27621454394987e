/* SPDX-License-Identifier: BSD-2-Clause */
/* Protection tags and registered memory. */
#ifndef VIPL_MEMORY_H
#define VIPL_MEMORY_H

#include "nic.h"

#include <uthash.h>

struct ptag {
    uint32_t number; /* the program's handle; never 0 */
    unsigned users;
    UT_hash_handle hh;
};

struct region {
    uint32_t key;
    unsigned posted; /* uses by incomplete descriptors */
    uintptr_t start;
    size_t len;
    struct ptag *ptag; /* or NULL */
    bool dead;         /* being deregistered */
    UT_hash_handle hh;
    struct vd_mr *mr;
    VIP_MEM_ATTRIBUTES attributes;
};

/* Finds the tag @handle, which may be NULL. Returns false if @nic has no such tag. */
bool ptag_find(struct nic *nic, VIP_PROTECTION_HANDLE handle, struct ptag **out);

/* Makes *@holder @ptag, and counts the users of both. */
void ptag_assign(struct ptag **holder, struct ptag *ptag);

/* What the peer of a VI with @ptag and @attributes can reach. */
struct vd_protection ptag_protection(const struct nic *nic, const struct ptag *ptag,
                                     const VIP_VI_ATTRIBUTES *attributes);

/* Frees every region and tag of a NIC that is closing. */
void memory_release(struct nic *nic);

/* Whether a VI with @ptag may use @region. */
static inline bool region_admits(const struct region *region, const struct ptag *ptag)
{
    return !region->dead && (region->ptag == ptag || !ptag);
}

static inline bool region_covers(const struct region *region, uintptr_t start, size_t len)
{
    const uintptr_t offset = start - region->start;
    return offset <= region->len && len <= region->len - offset;
}

/* Searches the table, and remembers the region in `recent`. */
struct region *region_look_up(struct nic *nic, uint32_t key);

static inline struct region *region_find(struct nic *nic, uint32_t key)
{
    struct region *region = nic->recent[key % RECENT_REGIONS];
    return region && region->key == key ? region : region_look_up(nic, key);
}

#endif
