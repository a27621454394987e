/* SPDX-License-Identifier: BSD-2-Clause */
/* Asks all the listeners of a host, at the same time, what they wait for. */
#ifndef VD_VI_CM_SURVEY_H
#define VD_VI_CM_SURVEY_H

#include "vi/cm/channel.h"
#include "vi/cm/index.h"

struct vd_survey;

/* One who wants the answers. Zero it and set the first four fields. */
struct vd_seeker {
    const struct vd_name *name; /* what it looks up, or NULL to list everything */
    bool patient;               /* wait for a listener as long as it is alive */
    /* @addr's link is as the listener names it. Must not leave the survey. */
    void (*found)(struct vd_seeker *seeker, const struct vd_addr *addr, const struct vd_item *item);
    /* The seeker has left the survey. With a status of 0, the text is "" or says who could not be asked. */
    void (*finished)(struct vd_seeker *seeker, const struct vd_cause *cause);
    struct vd_survey *survey; /* NULL unless it takes part in one */
    struct vd_node node;
    struct vd_index_slot slot;
};

/*
 * Surveys this user's listeners on this host if @count is 0, and otherwise the directory or listener at the first of
 * @addrs that answers. The callbacks come from the worker's progress. Returns 0 or -ENOMEM.
 */
int vd_survey_join(struct vd_cm *cm, const struct vd_addr *addrs, size_t count, struct vd_seeker *seeker);
/* Harmless if it has left. */
void vd_survey_leave(struct vd_seeker *seeker);

#endif
