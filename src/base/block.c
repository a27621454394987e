/* SPDX-License-Identifier: BSD-2-Clause */
/* The allocator of memory that a local peer can map: one memfd a block. */
#include "base/fd.h"
#include "base/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct allocation {
    struct vd_block block;
    unsigned fork_count; /* a child shares the pages, but has no descriptor and must leave them whole */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *tree;
static atomic_size_t count; /* lets programs with no blocks skip the lock */
static uint32_t last_id;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
}

/* fork() takes the locks of later handlers first: the regions, the blocks, the descriptors. */
__attribute__((constructor(102))) static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

/* Blocks that overlap are equal, so a search for one byte finds the block that holds it. */
static int compare(const void *left, const void *right)
{
    const struct vd_block *a = left;
    const struct vd_block *b = right;
    if ((uintptr_t)a->base + a->len <= (uintptr_t)b->base)
        return -1;
    return (uintptr_t)b->base + b->len <= (uintptr_t)a->base;
}

static struct allocation *find(const void *byte)
{
    const struct vd_block wanted = {.base = (uint8_t *)byte, .len = 1};
    struct allocation **found = tfind(&wanted, &tree, compare);
    return found ? *found : NULL;
}

int vd_memfd_create(const char *name, size_t len)
{
    int fd = vd_fd_adopt(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fd < 0)
        return fd;
    if (ftruncate(fd, (off_t)len) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return fd;
    vd_fd_close(&fd);
    return -ENOMEM;
}

static bool insert(struct allocation *entry)
{
    take_lock();
    entry->block.id = last_id + 1;
    const bool added = last_id < INT32_MAX && tsearch(entry, &tree, compare);
    last_id += added;
    count += added;
    drop_lock();
    return added;
}

int vd_alloc(size_t len, void **out)
{
    if (len == 0)
        return -EINVAL;
    if (len > INT64_MAX / 2)
        return -ENOMEM;
    len = vd_round_up(len, getpagesize());
    int fd = vd_memfd_create("viaduct-block", len);
    if (fd < 0)
        return fd;
    void *base = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct allocation *entry = base == MAP_FAILED ? NULL : malloc(sizeof(*entry));
    if (entry) {
        *entry = (struct allocation){{.base = base, .len = len, .fd = fd}, vd_fork_count()};
        if (insert(entry)) {
            *out = base;
            return 0;
        }
    }
    free(entry);
    if (base != MAP_FAILED)
        munmap(base, len);
    vd_fd_close(&fd);
    return -ENOMEM;
}

void vd_free(void *block)
{
    take_lock();
    struct allocation *entry = block ? find(block) : NULL;
    if (entry) {
        tdelete(entry, &tree, compare);
        count--;
    }
    drop_lock();
    if (!entry)
        return;
    munmap(entry->block.base, entry->block.len);
    if (entry->fork_count == vd_fork_count()) {
        /* A peer's mapping would keep the pages for as long as it lasts. */
        fallocate(entry->block.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)entry->block.len);
        vd_fd_close(&entry->block.fd);
    }
    free(entry);
}

bool vd_block_find(const void *buf, size_t len, struct vd_block *out)
{
    if (atomic_load_explicit(&count, memory_order_relaxed) == 0)
        return false;
    take_lock();
    const struct allocation *entry = find(buf);
    const bool found = entry && entry->fork_count == vd_fork_count() &&
                       len <= entry->block.len - (size_t)((const uint8_t *)buf - entry->block.base);
    if (found)
        *out = entry->block;
    drop_lock();
    return found;
}

void vd_unmap(const void *buf, size_t len)
{
    const size_t lead = (uintptr_t)buf % getpagesize();
    if (buf)
        munmap((uint8_t *)buf - lead, lead + len);
}
