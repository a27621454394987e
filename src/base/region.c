/* SPDX-License-Identifier: BSD-2-Clause */
/* The process's registered regions, and the check of every access that a peer makes to them. */
#include "base/memory.h"
#include "base/settings.h"

#include <errno.h>
#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>

/* Keys are random, so they are their own hash. */
#define HASH_FUNCTION(key, len, hash) ((hash) = *(const uint32_t *)(key))
#include <uthash.h>

#define REGIONS_MAX (1U << 24)

struct vd_mr {
    uint32_t key;
    unsigned rights;
    uint64_t domain;
    uint8_t *buf;
    uint64_t addr; /* of `buf`, as peers name it */
    uint64_t len;
    struct vd_node users;
    UT_hash_handle hh;
};

/* Writers go first, or a stream of puts could keep a deregistration waiting. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static struct vd_mr *regions;

static void before_fork(void)
{
    pthread_rwlock_wrlock(&lock);
}

/* The users are the parent's links, and the lock may count waiters that the child does not have. */
static void in_child(void)
{
    for (struct vd_mr *mr = regions; mr; mr = mr->hh.next)
        vd_list_init(&mr->users);
    pthread_rwlock_unlock(&lock);
    lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

__attribute__((constructor(103))) static void watch_forks(void)
{
    pthread_atfork(before_fork, vd_region_release, in_child);
}

static struct vd_mr *find(uint32_t key)
{
    struct vd_mr *mr;
    HASH_FIND(hh, regions, &key, sizeof(key), mr);
    return mr;
}

static int insert(struct vd_mr *mr)
{
    if (HASH_COUNT(regions) >= REGIONS_MAX)
        return -ENOSPC;
    do
        mr->key = randombytes_random() & ~VD_KEY_WINDOW;
    while (mr->key == 0 || find(mr->key));
    HASH_ADD(hh, regions, key, sizeof(mr->key), mr);
    return mr->hh.tbl ? 0 : -ENOMEM;
}

int vd_mr_register(void *buf, size_t len, unsigned rights, const struct vd_mr_opts *opts, struct vd_mr **out)
{
    struct vd_mr_opts ours;
    int status = vd_opts_copy(&ours, sizeof(ours), opts);
    if (status != 0)
        return status;
    if ((!buf && len > 0) || len > UINTPTR_MAX - (uintptr_t)buf || rights & ~VD_ALL_RIGHTS ||
        ours.flags & ~VD_MR_OFFSETS)
        return -EINVAL;
    struct vd_mr *mr = sodium_init() < 0 ? NULL : malloc(sizeof(*mr));
    if (!mr)
        return -ENOMEM;
    *mr = (struct vd_mr){.rights = rights, .domain = ours.domain, .buf = buf, .len = len};
    mr->addr = ours.flags & VD_MR_OFFSETS ? 0 : (uintptr_t)buf;
    vd_list_init(&mr->users);

    pthread_rwlock_wrlock(&lock);
    status = insert(mr);
    pthread_rwlock_unlock(&lock);
    if (status == 0)
        *out = mr;
    else
        free(mr);
    return status;
}

uint32_t vd_mr_key(const struct vd_mr *mr)
{
    return mr->key;
}

static void revoke_users(struct vd_mr *mr)
{
    for (struct vd_node *node; (node = vd_list_pop(&mr->users));) {
        struct vd_region_user *user = VD_CONTAINER(node, struct vd_region_user, node);
        user->revoke(user);
    }
}

int vd_mr_modify(struct vd_mr *mr, unsigned rights, uint64_t domain)
{
    if (rights & ~VD_ALL_RIGHTS)
        return -EINVAL;
    pthread_rwlock_wrlock(&lock);
    if (mr->rights & ~rights || mr->domain != domain)
        revoke_users(mr);
    mr->rights = rights;
    mr->domain = domain;
    pthread_rwlock_unlock(&lock);
    return 0;
}

void vd_mr_deregister(struct vd_mr *mr)
{
    if (!mr)
        return;
    pthread_rwlock_wrlock(&lock);
    revoke_users(mr);
    HASH_DEL(regions, mr);
    pthread_rwlock_unlock(&lock);
    free(mr);
}

static int check(const struct vd_mr *mr, const struct vd_protection *protection, uint64_t addr, uint64_t len,
                 unsigned right)
{
    if (!mr || !protection || (mr->domain ^ protection->domain) & ~protection->ignore)
        return -ENOKEY;
    if (addr < mr->addr || addr - mr->addr > mr->len || len > mr->len - (addr - mr->addr))
        return -ERANGE;
    return mr->rights & ~protection->deny & right ? 0 : -EACCES;
}

int vd_region_acquire(const struct vd_protection *protection, uint32_t key, uint64_t addr, uint64_t len, unsigned right,
                      void **out)
{
    pthread_rwlock_rdlock(&lock);
    const struct vd_mr *mr = find(key);
    const int status = check(mr, protection, addr, len, right);
    if (status == 0)
        *out = mr->buf ? mr->buf + (addr - mr->addr) : NULL;
    else
        pthread_rwlock_unlock(&lock);
    return status;
}

void vd_region_release(void)
{
    pthread_rwlock_unlock(&lock);
}

int vd_region_attach(const struct vd_protection *protection, uint32_t key, uint64_t addr, uint64_t len, unsigned right,
                     struct vd_region_user *user)
{
    pthread_rwlock_wrlock(&lock);
    struct vd_mr *mr = find(key);
    const int status = check(mr, protection, addr, len, right);
    vd_list_init(&user->node);
    if (status == 0)
        vd_list_append(&mr->users, &user->node);
    pthread_rwlock_unlock(&lock);
    return status;
}

void vd_region_detach(struct vd_region_user *user)
{
    pthread_rwlock_wrlock(&lock);
    vd_list_remove(&user->node);
    pthread_rwlock_unlock(&lock);
}
