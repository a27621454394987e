/* SPDX-License-Identifier: BSD-2-Clause */
/* Completion queues. */
#include "endpoint.h"

#include <sched.h>
#include <stdlib.h>

#define FIRST_CAPACITY 256
#define LEAST_BATCH 16        /* for a reader of one entry at a time, the backlog is cheaper than a poll for each */
#define LEAST_LIMIT (1 << 18) /* MPI asks for 100 entries and has far more operations under way */
#define YIELD_AFTER 512       /* empty reads, which take some 10 us */

static bool grow(struct vf_cq *cq)
{
    struct vf_entry *backlog = reallocarray(cq->backlog, 2 * cq->capacity, sizeof(*backlog));
    if (!backlog)
        return false;
    memcpy(backlog + cq->capacity, backlog, cq->head * sizeof(*backlog)); /* the part that had wrapped */
    cq->backlog = backlog;
    cq->capacity *= 2;
    return true;
}

void vf_cq_push(struct vf_cq *cq, const struct vf_entry *entry)
{
    if (!cq)
        return;
    if (cq->count < cq->capacity || grow(cq))
        cq->backlog[(cq->head + cq->count++) & (cq->capacity - 1)] = *entry;
    else
        cq->overrun = true;
    vf_waitable_announce(&cq->waitable);
}

static void pop(struct vf_cq *cq)
{
    cq->head = (cq->head + 1) & (cq->capacity - 1);
    cq->waitable.news = --cq->count > 0 || cq->overrun;
}

static bool error_is_next(const struct vf_cq *cq)
{
    return cq->count > 0 && cq->backlog[cq->head].status != 0;
}

/* The caller's arrays, and how far they are filled. */
struct reader {
    char *entries;
    size_t entry_size;
    fi_addr_t *sources; /* or NULL */
    size_t count, max;
};

/*
 * Each format is the start of the next. With a constant size the other stores, and the work of computing them, fall
 * away. A memcpy() would go by way of the stack, and stall on loading what has just been stored there.
 */
VF_INLINE void give(struct reader *reader, const struct fi_cq_tagged_entry *entry, fi_addr_t source)
{
    const size_t size = reader->entry_size;
    struct fi_cq_tagged_entry *out = (void *)(reader->entries + reader->count * size);
    out->op_context = entry->op_context;
    if (size >= sizeof(struct fi_cq_msg_entry)) {
        out->flags = entry->flags;
        out->len = entry->len;
    }
    if (size >= sizeof(struct fi_cq_data_entry)) {
        out->buf = entry->buf;
        out->data = entry->data;
    }
    if (size >= sizeof(struct fi_cq_tagged_entry))
        out->tag = entry->tag;
    if (reader->sources)
        reader->sources[reader->count] = source;
    reader->count++;
}

VF_INLINE void read_backlog(struct vf_cq *cq, struct reader *reader)
{
    while (cq->count > 0 && reader->count < reader->max && !error_is_next(cq)) {
        give(reader, &cq->backlog[cq->head].tagged, cq->backlog[cq->head].source);
        pop(cq);
    }
}

/* Gives the reader the plain, successful sends and receives for @cq that begin @batch. Returns how many. */
VF_INLINE size_t read_directly(const struct vf_cq *cq, struct vf_ep *ep, const struct vd_completion *batch,
                               size_t count, struct reader *reader)
{
    const struct vf_op *const records = ep->ops.all;
    const unsigned recv_op = ep->rx.direct == cq ? VD_OP_RECV : 0;
    const unsigned send_op = ep->tx.direct == cq ? VD_OP_SEND : 0;
    const struct vd_completion *done = batch;
    if (VF_UNLIKELY(count > reader->max - reader->count))
        count = reader->max - reader->count;
    for (; done < batch + count && VF_LIKELY(done->status == 0) && !vf_is_record(records, done->context); done++) {
        if (VF_LIKELY(done->op == recv_op)) {
            const struct fi_cq_tagged_entry entry = vf_received(done, done->context);
            give(reader, &entry, reader->sources ? vf_peer_source_addr(ep, done->conn) : FI_ADDR_NOTAVAIL);
        } else if (VF_LIKELY(done->op == send_op)) {
            const struct fi_cq_tagged_entry entry = {.op_context = done->context, .flags = vf_kind_of(done) | FI_SEND};
            give(reader, &entry, FI_ADDR_NOTAVAIL);
        } else {
            break;
        }
    }
    return done - batch;
}

VF_INLINE int batch_size(size_t max)
{
    return max < LEAST_BATCH ? LEAST_BATCH : max > VF_BATCH ? VF_BATCH : (int)max;
}

VF_INLINE void read_batch(struct vf_cq *cq, struct vf_ep *ep, const struct vd_completion *batch, size_t count,
                          struct reader *reader)
{
    for (size_t i = 0; i < count; i++) {
        if (cq->count == 0)
            i += read_directly(cq, ep, batch + i, count - i, reader);
        if (i < count)
            vf_ep_dispatch(ep, &batch[i]);
    }
}

VF_INLINE void read_endpoint(struct vf_cq *cq, struct vf_ep *ep, struct reader *reader)
{
    struct vd_completion batch[VF_BATCH];
    const int wanted = batch_size(reader->max);
    int count;
    do { /* a whole batch may be for the endpoint's other queue */
        count = vf_ep_poll(ep, batch, wanted);
        read_batch(cq, ep, batch, count, reader);
    } while (count == wanted && reader->count == 0 && cq->count == 0);
    vf_ep_polled(ep);
}

/* Returns what the libfabric call does. */
VF_INLINE ssize_t finish_reading(struct vf_cq *cq, struct reader *reader)
{
    read_backlog(cq, reader);
    if (reader->count > 0)
        return (ssize_t)reader->count;
    if (cq->count > 0)
        return error_is_next(cq) ? -FI_EAVAIL : 0;
    return cq->overrun ? -FI_EOVERRUN : -FI_EAGAIN;
}

VF_INLINE ssize_t read_locked(struct vf_cq *cq, void *buf, size_t max, fi_addr_t *sources, size_t entry_size)
{
    struct reader reader = {.entries = buf, .entry_size = entry_size, .sources = sources, .max = max};
    if (VF_UNLIKELY(cq->waitable.promised))
        vf_waitable_awake(&cq->waitable);
    if (VF_LIKELY(cq->count == 0 || max == 0 || error_is_next(cq)))
        for (unsigned i = 0; i < cq->waitable.ep_count; i++)
            read_endpoint(cq, cq->waitable.eps[i], &reader);
    return finish_reading(cq, &reader);
}

static VF_NOINLINE ssize_t read_any(struct vf_cq *cq, void *buf, size_t count, fi_addr_t *sources)
{
    switch (sources ? 0 : cq->entry_size) { /* a copy of the loop for each of the usual formats */
    case sizeof(struct fi_cq_entry):
        return read_locked(cq, buf, count, NULL, sizeof(struct fi_cq_entry));
    case sizeof(struct fi_cq_tagged_entry):
        return read_locked(cq, buf, count, NULL, sizeof(struct fi_cq_tagged_entry));
    default:
        return read_locked(cq, buf, count, sources, cq->entry_size);
    }
}

/*
 * Returns @rc. MPIs wait for a send by reading without pause, so with more ranks than cores each large message would
 * cost a time slice before its receiver could run.
 */
VF_INLINE ssize_t yield_if_idle(struct vf_cq *cq, ssize_t rc)
{
    const unsigned empty = rc == -FI_EAGAIN ? atomic_load_explicit(&cq->empty_reads, memory_order_relaxed) + 1 : 0;
    atomic_store_explicit(&cq->empty_reads, empty % YIELD_AFTER, memory_order_relaxed);
    if (VF_UNLIKELY(empty == YIELD_AFTER))
        sched_yield();
    return rc;
}

static ssize_t cq_readfrom(struct fid_cq *fid, void *buf, size_t count, fi_addr_t *sources)
{
    struct vf_cq *cq = (struct vf_cq *)fid;
    vf_lock(cq->waitable.domain);
    const ssize_t rc = read_any(cq, buf, count, sources);
    vf_unlock(cq->waitable.domain);
    return yield_if_idle(cq, rc);
}

static VF_NOINLINE ssize_t read_rest(struct vf_cq *cq, const struct vd_completion *batch, size_t count, void *buf,
                                     size_t given, size_t max)
{
    struct reader reader = {.entries = buf, .entry_size = cq->entry_size, .count = given, .max = max};
    read_batch(cq, cq->waitable.eps[0], batch, count, &reader);
    return finish_reading(cq, &reader);
}

/* The only queue of one endpoint, with no lock, sleeper or backlog, needs just a poll and a change of format. */
VF_INLINE ssize_t read_sized(struct fid_cq *fid, void *buf, size_t max, size_t entry_size)
{
    struct vf_cq *cq = (struct vf_cq *)fid;
    struct vf_ep *ep = cq->waitable.ep_count == 1 ? cq->waitable.eps[0] : NULL;
    if (VF_UNLIKELY(!ep || !ep->one_queue || cq->count > 0 || cq->overrun || ep->domain->sleepers > 0))
        return cq_readfrom(fid, buf, max, NULL);
    struct vd_completion batch[VF_BATCH];
    struct reader reader = {.entries = buf, .entry_size = entry_size, .max = max};
    ep->refused = false;
    const size_t count = vd_poll(ep->worker, batch, batch_size(max));
    if (count == 0)
        return yield_if_idle(cq, -FI_EAGAIN);
    atomic_store_explicit(&cq->empty_reads, 0, memory_order_relaxed);
    const size_t given = read_directly(cq, ep, batch, count, &reader);
    return VF_LIKELY(given == count) ? (ssize_t)given : read_rest(cq, batch + given, count - given, buf, given, max);
}

static ssize_t read_context(struct fid_cq *fid, void *buf, size_t count)
{
    return read_sized(fid, buf, count, sizeof(struct fi_cq_entry));
}

static ssize_t read_msg(struct fid_cq *fid, void *buf, size_t count)
{
    return read_sized(fid, buf, count, sizeof(struct fi_cq_msg_entry));
}

static ssize_t read_data(struct fid_cq *fid, void *buf, size_t count)
{
    return read_sized(fid, buf, count, sizeof(struct fi_cq_data_entry));
}

static ssize_t read_tagged(struct fid_cq *fid, void *buf, size_t count)
{
    return read_sized(fid, buf, count, sizeof(struct fi_cq_tagged_entry));
}

/* The engine's statuses are errno values, but libfabric has names for only some. */
static int fabric_error(int status)
{
    switch (-status) {
    case EMSGSIZE:
        return FI_ETRUNC;
    case EPERM:
    case ENXIO:
    case EKEYREJECTED:
    case EPROTOTYPE:
        return FI_ECONNREFUSED;
    case EPROTO:
        return FI_EIO;
    default:
        return -status;
    }
}

static ssize_t cq_readerr(struct fid_cq *fid, struct fi_cq_err_entry *out, uint64_t flags)
{
    struct vf_cq *cq = (struct vf_cq *)fid;
    vf_lock(cq->waitable.domain);
    const bool found = error_is_next(cq);
    if (found) {
        const struct vf_entry *entry = &cq->backlog[cq->head];
        memcpy(out, &entry->tagged, sizeof(entry->tagged));
        out->olen = entry->overflow;
        out->err = fabric_error(entry->status);
        out->prov_errno = -entry->status;
        if (out->err_data_size == 0) /* otherwise it is the caller's buffer */
            out->err_data = NULL;
        out->err_data_size = 0;
        pop(cq);
    }
    vf_unlock(cq->waitable.domain);
    return found ? 1 : -FI_EAGAIN;
}

static bool readable(struct vf_waitable *waitable, const void *unused)
{
    return waitable->news || atomic_exchange(&((struct vf_cq *)waitable)->signalled, false);
}

static ssize_t cq_sreadfrom(struct fid_cq *fid, void *buf, size_t count, fi_addr_t *sources, const void *cond,
                            int timeout)
{
    struct vf_cq *cq = (struct vf_cq *)fid;
    vf_lock(cq->waitable.domain);
    ssize_t rc = cq->count > 0 ? 0 : vf_waitable_wait(&cq->waitable, readable, NULL, timeout);
    if (rc != -FI_EINVAL)
        rc = read_any(cq, buf, count, sources);
    vf_unlock(cq->waitable.domain);
    return rc;
}

static ssize_t cq_sread(struct fid_cq *fid, void *buf, size_t count, const void *cond, int timeout)
{
    return cq_sreadfrom(fid, buf, count, NULL, cond, timeout);
}

static int cq_signal(struct fid_cq *fid)
{
    struct vf_cq *cq = (struct vf_cq *)fid;
    if (cq->waitable.fd < 0)
        return -FI_EINVAL;
    cq->signalled = true;
    vf_waitable_ring(&cq->waitable);
    return 0;
}

static const char *cq_strerror(struct fid_cq *fid, int prov_errno, const void *err_data, char *buf, size_t len)
{
    return vf_strerror(prov_errno, buf, len);
}

static int cq_close(struct fid *fid)
{
    struct vf_cq *cq = (struct vf_cq *)fid;
    const int rc = vf_waitable_close(&cq->waitable);
    if (rc != 0)
        return rc;
    free(cq->backlog);
    free(cq);
    return 0;
}

static struct fi_ops cq_fid_ops = VF_FID_OPS(cq_close, VF_UNSUPPORTED, vf_waitable_control);

static const struct fi_ops_cq cq_ops = {
    .size = sizeof(cq_ops),
    .readfrom = cq_readfrom,
    .readerr = cq_readerr,
    .sread = cq_sread,
    .sreadfrom = cq_sreadfrom,
    .signal = cq_signal,
    .strerror = cq_strerror,
};

static const struct format {
    size_t entry_size;
    ssize_t (*read)(struct fid_cq *fid, void *buf, size_t count);
} formats[] = {
    [FI_CQ_FORMAT_CONTEXT] = {sizeof(struct fi_cq_entry), read_context},
    [FI_CQ_FORMAT_MSG] = {sizeof(struct fi_cq_msg_entry), read_msg},
    [FI_CQ_FORMAT_DATA] = {sizeof(struct fi_cq_data_entry), read_data},
    [FI_CQ_FORMAT_TAGGED] = {sizeof(struct fi_cq_tagged_entry), read_tagged},
};

int vf_cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **out, void *context)
{
    if ((unsigned)attr->format > FI_CQ_FORMAT_TAGGED)
        return -FI_ENOSYS;
    if (attr->flags & ~FI_AFFINITY)
        return -FI_EBADFLAGS;
    struct vf_cq *cq = calloc(1, sizeof(*cq));
    if (!cq)
        return -FI_ENOMEM;
    cq->capacity = FIRST_CAPACITY;
    cq->backlog = calloc(cq->capacity, sizeof(*cq->backlog));
    const int rc = cq->backlog ? vf_waitable_open(&cq->waitable, vf_domain_of(domain), attr->wait_obj) : -FI_ENOMEM;
    if (rc != 0) {
        free(cq->backlog);
        free(cq);
        return rc;
    }
    if (attr->format == FI_CQ_FORMAT_UNSPEC)
        attr->format = FI_CQ_FORMAT_CONTEXT;
    cq->ops = cq_ops;
    cq->ops.read = formats[attr->format].read;
    cq->waitable.cq = (struct fid_cq){{FI_CLASS_CQ, context, &cq_fid_ops}, &cq->ops};
    cq->entry_size = formats[attr->format].entry_size;
    cq->limit = attr->size > LEAST_LIMIT ? attr->size : LEAST_LIMIT;
    *out = &cq->waitable.cq;
    return 0;
}
