/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Copies straight from the sender's buffer to the receiver's. The receiver copies from a block that it maps, or else
 * both sides call the kernel: they claim chunks from opposite ends, so each copies half if both are there, and the
 * receiver copies all if the sender is not.
 */
#include "base/fd.h"
#include "link/shm/shm.h"

#include <dirent.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

/*
 * The kernel pins each page that it copies, so two staged copies are faster until the data outgrows the caches. Between
 * distant cores it depends on the program: staging wins for data that the sender has just written, and the kernel for
 * data that it has not. There the sender offers sooner, and the receiver goes by what each has cost it.
 */
#define KERNEL_MIN (3 * VD_MIB)
#define KERNEL_MIN_FAR (128 * VD_KIB)
#define MEMORY_COST (150 * VD_NS_PER_US) /* of reading a MiB, which staging between distant cores cannot beat */
#define KERNEL_INERTIA 4
#define KERNEL_TRIES 3  /* in a row, since the first finds nothing in the caches */
#define TRY_AFTER_MIN 8 /* messages */
#define TRY_AFTER_MAX 256
#define CHUNK_MAX (512 * VD_KIB)
#define REVOKE_WAIT_MS 1000
#define REVOKE_NAP_US 50

static bool is_peer(const struct vd_shm *shm)
{
    uint64_t nonce[2];
    const struct iovec local = {nonce, sizeof(nonce)};
    const struct iovec remote = {(void *)(uintptr_t)shm->theirs.nonce_addr, sizeof(nonce)};
    return process_vm_readv(shm->process.pid, &local, 1, &remote, 1, 0) == sizeof(nonce) &&
           memcmp(nonce, shm->theirs.nonce, sizeof(nonce)) == 0;
}

static void give_up_on_kernel(struct vd_shm_process *process)
{
    process->reach = VD_SHM_UNREACHABLE;
    vd_fd_close(&process->pidfd);
}

/* The nonce is read after the pidfd is opened, so the pidfd is the peer's, and the id is too while that is alive. */
static bool kernel_can_copy(struct vd_shm *shm)
{
    struct vd_shm_process *process = &shm->process;
    if (process->reach == VD_SHM_UNTRIED && shm->rx.area && !shm->ended && !shm->link.isolated) {
        process->pidfd = process->pid > 0 ? vd_fd_adopt((int)syscall(SYS_pidfd_open, process->pid, 0)) : -1;
        process->reach = VD_SHM_REACHABLE;
        if (process->pidfd < 0 || !is_peer(shm))
            give_up_on_kernel(process);
    }
    return process->reach == VD_SHM_REACHABLE;
}

/* The pidfd shows an exit, and the socket an exec(), after which the id names other memory. */
static bool peer_is_alive(struct vd_shm *shm)
{
    struct pollfd ends[] = {{.fd = shm->process.pidfd, .events = POLLIN}, {.fd = shm->fd}};
    if (shm->process.seen_alive != shm->link.worker->round && poll(ends, VD_COUNT(ends), 0) != 0)
        return false;
    shm->process.seen_alive = shm->link.worker->round;
    return true;
}

static bool offer(struct vd_link *link, const void *buf, size_t len, struct vd_segment *out)
{
    struct vd_shm *shm = vd_shm_of(link);
    struct vd_block block;
    *out = (struct vd_segment){(uintptr_t)buf, len, 0};
    if (len >= VD_SHM_BLOCK_MIN && vd_block_find(buf, len, &block) && vd_shm_export(shm, &block, false) >= 0) {
        out->key = block.id;
        return true;
    }
    if (len >= KERNEL_MIN_FAR)
        vd_shm_measure_distance(&shm->tx);
    return len >= (shm->tx.distance.far ? KERNEL_MIN_FAR : KERNEL_MIN) && kernel_can_copy(shm);
}

/* By the kernel we copy only half, but the other half ends up in the sender's cache, which costs whoever reads it. */
static bool kernel_is_faster(struct vd_shm_costs *costs)
{
    const bool beyond_doubt = costs->kernel <= MEMORY_COST;
    const bool kernel = beyond_doubt || (costs->staged > 0 && costs->kernel * 4 / 5 <= costs->staged);
    if (kernel != costs->kernel_won) {
        costs->kernel_won = kernel;
        costs->choices = 0;
        costs->try_after = TRY_AFTER_MIN;
    }
    /* A path's cost shows only while it is used, so the loser is tried again, ever more rarely. */
    if (beyond_doubt || costs->choices++ < costs->try_after)
        return kernel;
    if (kernel || costs->choices >= costs->try_after + KERNEL_TRIES) {
        costs->choices = 0;
        costs->try_after = vd_min(4 * costs->try_after, TRY_AFTER_MAX);
    }
    return !kernel;
}

static bool begin(struct vd_link *link, struct vd_share *share)
{
    struct vd_shm *shm = vd_shm_of(link);
    share->ticket = 0;
    vd_shm_light_beacon(shm);
    if (vd_shm_in_block(shm, &share->remote))
        return true;
    if (!kernel_can_copy(shm) || (share->len < KERNEL_MIN && !kernel_is_faster(&shm->rx.costs)))
        return false;
    const unsigned index = __builtin_ctzll(~shm->process.tickets);
    if (index < VD_SHM_TICKETS) {
        shm->process.tickets |= 1ULL << index;
        atomic_store_explicit(&shm->tx.area->tickets[index].claims, 0, memory_order_relaxed);
        share->ticket = index + 1;
    }
    return true;
}

static void end(struct vd_link *link, struct vd_share *share)
{
    if (share->ticket != 0)
        vd_shm_of(link)->process.tickets &= ~(1ULL << (share->ticket - 1));
    share->ticket = 0;
}

static uint64_t chunk_size(uint64_t len)
{
    return vd_min(vd_round_up(len / 2 + 1, VD_CACHE_LINE), CHUNK_MAX);
}

/* Sets *@offset to this side's next chunk. Returns how many were unclaimed before, or an error. */
static int64_t claim(struct vd_shm *shm, const struct vd_share *share, uint64_t *offset)
{
    const uint64_t size = chunk_size(share->len);
    const uint64_t chunks = (share->len + size - 1) / size;
    if (share->copied >= share->len)
        return 0;
    if (share->ticket == 0) {
        *offset = share->copied;
        return (int64_t)(chunks - share->copied / size);
    }
    if (share->ticket > VD_SHM_TICKETS)
        return -EPROTO;
    struct vd_shm_area *area = share->sending ? shm->rx.area : shm->tx.area;
    const uint64_t before = atomic_fetch_add(&area->tickets[share->ticket - 1].claims, share->sending ? 1ULL << 32 : 1);
    const uint64_t front = (uint32_t)before;
    const uint64_t back = before >> 32;
    if (front + back >= chunks)
        return 0;
    *offset = (share->sending ? chunks - 1 - back : front) * size;
    return (int64_t)(chunks - front - back);
}

static int kernel_result(struct vd_shm *shm, ssize_t copied, size_t len)
{
    if (copied == (ssize_t)len)
        return 0;
    if (copied < 0 && (errno == EPERM || errno == ENOSYS)) /* a filter that came after the first try */
        give_up_on_kernel(&shm->process);
    return -EFAULT;
}

/* An interrupt or a cold cache only ever adds, so a fall counts at once and a rise only if it lasts. */
static void note_kernel_cost(struct vd_shm_costs *costs, uint64_t sample)
{
    vd_shm_blend_cost(&costs->kernel, sample, sample < costs->kernel ? 1 : KERNEL_INERTIA);
}

static int read_chunk(struct vd_shm *shm, const struct vd_share *share, uint64_t offset, size_t len)
{
    const uint8_t *mapped = vd_shm_in_block(shm, &share->remote);
    const struct iovec local = {share->local + offset, len};
    const struct iovec remote = {(void *)(uintptr_t)(share->remote.addr + offset), len};
    int status = 0;
    if (mapped) {
        memcpy(local.iov_base, mapped + offset, len);
    } else if (kernel_can_copy(shm) && peer_is_alive(shm)) {
        const uint64_t began = vd_now();
        status = kernel_result(shm, process_vm_readv(shm->process.pid, &local, 1, &remote, 1, 0), len);
        if (len >= KERNEL_MIN_FAR / 2)
            note_kernel_cost(&shm->rx.costs, vd_shm_cost_since(began, len));
    } else {
        status = -EFAULT;
    }
    return vd_shm_peer_open(shm) ? status : -ECONNRESET;
}

/*
 * The kernel reads the destination from the peer's area as the call begins. So if we are stopped after the check of the
 * peer's state, the peer can still call the copy off, by zeroing the length there.
 */
static int write_chunk(struct vd_shm *shm, const struct vd_share *share, uint64_t offset, size_t len)
{
    struct vd_shm_area *area = shm->rx.area;
    const struct iovec local = {share->local + offset, len};
    int status = -ECONNRESET;
    atomic_store_explicit(&area->guard.addr, share->remote.addr + offset, memory_order_relaxed);
    atomic_store_explicit(&area->guard.len, len, memory_order_relaxed);
    atomic_store(&area->guard.busy, 1);
    if (atomic_load(&area->state) == VD_SHM_OPEN) {
        const struct iovec *remote = (const struct iovec *)(void *)&area->guard;
        status = kernel_result(shm, process_vm_writev(shm->process.pid, &local, 1, remote, 1, 0), len);
    }
    atomic_store_explicit(&area->guard.busy, 0, memory_order_release);
    return status;
}

static int step(struct vd_link *link, struct vd_share *share)
{
    struct vd_shm *shm = vd_shm_of(link);
    uint64_t offset = 0;
    if (shm->ended)
        return -ECONNRESET;
    if (share->sending && (share->ticket == 0 || !kernel_can_copy(shm) || !peer_is_alive(shm)))
        return 0;
    const int64_t unclaimed = claim(shm, share, &offset);
    if (unclaimed <= 0)
        return (int)unclaimed;
    const size_t len = vd_min(chunk_size(share->len), share->len - offset);
    const int status = share->sending ? write_chunk(shm, share, offset, len) : read_chunk(shm, share, offset, len);
    if (status != 0)
        return status;
    share->copied += len;
    return unclaimed > 1;
}

/* Whether a thread of @pid is running or in an uninterruptible wait, as one inside the copy must be. */
static bool may_be_copying(pid_t pid)
{
    char path[320];
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    bool running = !threads;
    for (const struct dirent *thread; !running && (thread = readdir(threads));) {
        char line[128] = "";
        snprintf(path, sizeof(path), "/proc/%d/task/%s/stat", pid, thread->d_name);
        FILE *file = thread->d_name[0] == '.' ? NULL : fopen(path, "re");
        if (!file)
            continue;
        line[fread(line, 1, sizeof(line) - 1, file)] = '\0';
        fclose(file);
        const char *name_end = strrchr(line, ')');
        running = name_end && name_end[1] == ' ' && (name_end[2] == 'R' || name_end[2] == 'D');
    }
    if (threads)
        closedir(threads);
    return running;
}

static bool has_exited(const struct vd_shm_process *process)
{
    struct pollfd exit = {.fd = process->pidfd, .events = POLLIN};
    return poll(&exit, 1, 0) > 0;
}

/* A copy that is inside the kernel cannot be stopped there, so it ends within moments. */
void vd_shm_revoke(struct vd_shm *shm)
{
    struct vd_shm_area *area = shm->tx.area;
    if (shm->process.tickets == 0)
        return;
    atomic_store(&area->guard.len, 0);
    const uint64_t deadline = vd_deadline(REVOKE_WAIT_MS);
    while (atomic_load(&area->guard.busy) && !has_exited(&shm->process) && may_be_copying(shm->process.pid) &&
           vd_now() < deadline)
        usleep(REVOKE_NAP_US);
}

const struct vd_link_direct vd_shm_direct = {offer, begin, step, end, vd_shm_lend, vd_shm_map};
