/* SPDX-License-Identifier: BSD-2-Clause */
/* Poll sets: fi_poll() over several completion queues and counters. */
#include "waitable.h"

#include <stdlib.h>
#include <utlist.h>

struct member {
    struct member *prev, *next;
    struct vf_waitable *waitable;
};

struct pollset {
    struct fid_poll fid;
    struct vf_domain *domain;
    struct member *members;
};

static int pollset_poll(struct fid_poll *fid, void **contexts, int count)
{
    struct pollset *set = (struct pollset *)fid;
    int found = 0;
    vf_lock(set->domain);
    for (const struct member *member = set->members; member; member = member->next)
        vf_waitable_progress(member->waitable);
    for (const struct member *member = set->members; member; member = member->next) {
        struct vf_waitable *waitable = member->waitable;
        if (!waitable->news || found >= count)
            continue;
        contexts[found++] = waitable->fid.context;
        if (waitable->fid.fclass == FI_CLASS_CNTR)
            waitable->news = false;
    }
    vf_unlock(set->domain);
    return found;
}

static int pollset_add(struct fid_poll *fid, struct fid *added, uint64_t flags)
{
    struct pollset *set = (struct pollset *)fid;
    struct vf_waitable *waitable = vf_waitable_of(added);
    if (!waitable || waitable->domain != set->domain)
        return -FI_EINVAL;
    struct member *member = calloc(1, sizeof(*member));
    if (!member)
        return -FI_ENOMEM;
    member->waitable = waitable;
    vf_lock(set->domain);
    DL_APPEND(set->members, member);
    waitable->users++;
    vf_unlock(set->domain);
    return 0;
}

static int pollset_del(struct fid_poll *fid, struct fid *removed, uint64_t flags)
{
    struct pollset *set = (struct pollset *)fid;
    struct member *member;
    vf_lock(set->domain);
    DL_SEARCH_SCALAR(set->members, member, waitable, vf_waitable_of(removed));
    const int rc = member ? 0 : -FI_ENOENT;
    if (member) {
        DL_DELETE(set->members, member);
        member->waitable->users--;
        free(member);
    }
    vf_unlock(set->domain);
    return rc;
}

static int pollset_close(struct fid *fid)
{
    struct pollset *set = (struct pollset *)fid;
    vf_lock(set->domain);
    for (struct member *member = set->members, *next; member; member = next) {
        next = member->next;
        member->waitable->users--;
        free(member);
    }
    vf_unlock(set->domain);
    set->domain->users--;
    free(set);
    return 0;
}

static struct fi_ops pollset_fid_ops = VF_FID_OPS(pollset_close, VF_UNSUPPORTED, VF_UNSUPPORTED);

static struct fi_ops_poll pollset_ops = {
    .size = sizeof(pollset_ops),
    .poll = pollset_poll,
    .poll_add = pollset_add,
    .poll_del = pollset_del,
};

int vf_poll_open(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **out)
{
    if (attr && attr->flags)
        return -FI_EBADFLAGS;
    struct pollset *set = calloc(1, sizeof(*set));
    if (!set)
        return -FI_ENOMEM;
    set->fid = (struct fid_poll){{FI_CLASS_POLL, NULL, &pollset_fid_ops}, &pollset_ops};
    set->domain = vf_domain_of(domain);
    set->domain->users++;
    *out = &set->fid;
    return 0;
}
