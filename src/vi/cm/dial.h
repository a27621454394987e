/* SPDX-License-Identifier: BSD-2-Clause */
/* Chooses a link, and brings one up to the first of several addresses that answers. */
#ifndef VD_VI_CM_DIAL_H
#define VD_VI_CM_DIAL_H

#include "vi/cm/cm.h"
#include "vi/cm/wire.h"

#define VD_CARD_PATIENCE_MS 2000 /* a card that calls a host without one may hear nothing at all */

/* Where to connect. Each address's `link` is kept to; where it is VD_LINK_AUTO, the dialler chooses. */
struct vd_dial_plan {
    const struct vd_addr *addrs;
    size_t count;
    uint32_t stagger_ms; /* the head start of each address on the next; 0 for the default */
    struct vd_link_opts opts;
};

struct vd_dial_result {
    struct vd_link *link;  /* set its handler and owner; NULL if none came up */
    struct vd_addr addr;   /* the one of the plan that answered */
    enum vd_choice choice; /* VD_CHOICE_UNKNOWN if the address named the link */
    struct vd_cause cause;
};

struct vd_dial;

/* Returns NULL if out of memory. Otherwise @done is called once, from the worker's progress, when the dial has gone. */
struct vd_dial *vd_dial_start(struct vd_worker *worker, const struct vd_dial_plan *plan,
                              void (*done)(void *owner, const struct vd_dial_result *result), void *owner);
void vd_dial_cancel(struct vd_dial *dial);

/* Applies VIADUCT_LINK to @addr and checks that it can be used. Returns 0, or -EINVAL and a cause. */
int vd_choose_forced(struct vd_worker *worker, struct vd_addr *addr);

const char *vd_choice_text(unsigned choice);

#endif
