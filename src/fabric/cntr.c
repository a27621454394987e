/* SPDX-License-Identifier: BSD-2-Clause */
/* Counters. */
#include "cntr.h"

#include <stdlib.h>

static struct vf_cntr *cntr_of(struct fid_cntr *fid)
{
    return (struct vf_cntr *)fid;
}

static uint64_t load(struct vf_cntr *cntr, const uint64_t *field)
{
    vf_lock(cntr->waitable.domain);
    vf_waitable_awake(&cntr->waitable);
    vf_waitable_progress(&cntr->waitable);
    const uint64_t value = *field;
    cntr->waitable.news = false;
    vf_unlock(cntr->waitable.domain);
    return value;
}

static int store(struct vf_cntr *cntr, uint64_t *field, bool add, uint64_t value)
{
    vf_lock(cntr->waitable.domain);
    *field = add ? *field + value : value;
    vf_waitable_announce(&cntr->waitable);
    vf_unlock(cntr->waitable.domain);
    return 0;
}

static uint64_t cntr_read(struct fid_cntr *fid)
{
    return load(cntr_of(fid), &cntr_of(fid)->value);
}

static uint64_t cntr_readerr(struct fid_cntr *fid)
{
    return load(cntr_of(fid), &cntr_of(fid)->errors);
}

static int cntr_add(struct fid_cntr *fid, uint64_t value)
{
    return store(cntr_of(fid), &cntr_of(fid)->value, true, value);
}

static int cntr_adderr(struct fid_cntr *fid, uint64_t value)
{
    return store(cntr_of(fid), &cntr_of(fid)->errors, true, value);
}

static int cntr_set(struct fid_cntr *fid, uint64_t value)
{
    return store(cntr_of(fid), &cntr_of(fid)->value, false, value);
}

static int cntr_seterr(struct fid_cntr *fid, uint64_t value)
{
    return store(cntr_of(fid), &cntr_of(fid)->errors, false, value);
}

struct goal {
    uint64_t threshold;
    uint64_t errors; /* when the wait began */
};

static bool reached(struct vf_waitable *waitable, const void *arg)
{
    const struct vf_cntr *cntr = (const struct vf_cntr *)waitable;
    const struct goal *goal = arg;
    return cntr->value >= goal->threshold || cntr->errors != goal->errors;
}

static int cntr_wait(struct fid_cntr *fid, uint64_t threshold, int timeout)
{
    struct vf_cntr *cntr = cntr_of(fid);
    vf_lock(cntr->waitable.domain);
    const struct goal goal = {threshold, cntr->errors};
    int rc = vf_waitable_wait(&cntr->waitable, reached, &goal, timeout);
    if (rc == 0 && cntr->value < threshold)
        rc = -FI_EAVAIL;
    vf_unlock(cntr->waitable.domain);
    return rc;
}

static int cntr_close(struct fid *fid)
{
    const int rc = vf_waitable_close((struct vf_waitable *)fid);
    if (rc == 0)
        free(fid);
    return rc;
}

static struct fi_ops cntr_fid_ops = VF_FID_OPS(cntr_close, VF_UNSUPPORTED, vf_waitable_control);

static struct fi_ops_cntr cntr_ops = {
    .size = sizeof(cntr_ops),
    .read = cntr_read,
    .readerr = cntr_readerr,
    .add = cntr_add,
    .set = cntr_set,
    .wait = cntr_wait,
    .adderr = cntr_adderr,
    .seterr = cntr_seterr,
};

int vf_cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **out, void *context)
{
    if (attr->events != FI_CNTR_EVENTS_COMP)
        return -FI_ENOSYS;
    if (attr->flags)
        return -FI_EBADFLAGS;
    struct vf_cntr *cntr = calloc(1, sizeof(*cntr));
    if (!cntr)
        return -FI_ENOMEM;
    const int rc = vf_waitable_open(&cntr->waitable, vf_domain_of(domain), attr->wait_obj);
    if (rc != 0) {
        free(cntr);
        return rc;
    }
    cntr->waitable.cntr = (struct fid_cntr){{FI_CLASS_CNTR, context, &cntr_fid_ops}, &cntr_ops};
    *out = &cntr->waitable.cntr;
    return 0;
}
