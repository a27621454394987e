/* SPDX-License-Identifier: BSD-2-Clause */
/* Reading and checking a posted descriptor. The checks return 0 or a VIP_STATUS_* error. Inline: every post has them.
 */
#ifndef VIPL_DESCRIPTOR_H
#define VIPL_DESCRIPTOR_H

#include "vi.h"

/* A descriptor's data segments, as the engine takes them. */
struct pieces {
    uint64_t len;
    uint32_t count;
    struct region *region; /* of the first */
    bool scattered;        /* others are in another region */
    struct iovec *iov;     /* room for MAX_SEGMENTS; apart, so that the rest can stay in registers */
};

/* Not through DS[], which has only two. */
ALWAYS_INLINE const VIP_DESCRIPTOR_SEGMENT *desc_segments(const VIP_DESCRIPTOR *desc)
{
    return (const VIP_DESCRIPTOR_SEGMENT *)((const char *)desc + sizeof(VIP_CONTROL_SEGMENT));
}

/* Returns the region @key if @vi may read all of @desc in it, or else NULL. Sets *@segments. */
ALWAYS_INLINE struct region *desc_locate(const struct vi *vi, const VIP_DESCRIPTOR *desc, uint32_t key,
                                         uint16_t *segments)
{
    const uintptr_t start = (uintptr_t)desc;
    struct region *home = region_find(vi->handle.nic, key);
    if (start % VIP_DESCRIPTOR_ALIGNMENT != 0 || !home || !region_admits(home, vi->ptag) ||
        !region_covers(home, start, sizeof(desc->CS)))
        return NULL;
    *segments = desc->CS.SegCount;
    const size_t read = *segments <= MAX_SEGMENTS ? *segments : 0; /* too many is a format error */
    return region_covers(home, start, sizeof(desc->CS) + read * sizeof(VIP_DESCRIPTOR_SEGMENT)) ? home : NULL;
}

/* Returns the region @key if it was used lately and @vi may reach the @len bytes at @start in it, or else NULL. */
ALWAYS_INLINE struct region *recent_region(const struct nic *nic, const struct vi *vi, uint32_t key, const void *start,
                                           size_t len)
{
    struct region *region = nic->recent[key % RECENT_REGIONS];
    return region && region->key == key && (region->ptag == vi->ptag || !vi->ptag) &&
                   region_covers(region, (uintptr_t)start, len)
               ? region
               : NULL;
}

/* Whether @desc is plainly a good send or receive of one segment with no flag. If so, sets its two regions. */
ALWAYS_INLINE bool desc_is_simple(const struct nic *nic, const struct vi *vi, const VIP_DESCRIPTOR *desc, uint32_t key,
                                  struct region **home, struct region **data)
{
    const VIP_DATA_SEGMENT *segment = &desc->DS[0].Local;
    return (uintptr_t)desc % VIP_DESCRIPTOR_ALIGNMENT == 0 &&
           (*home = recent_region(nic, vi, key, desc, sizeof(desc->CS) + sizeof(*segment))) && desc->CS.SegCount == 1 &&
           desc->CS.Control == VIP_CONTROL_OP_SENDRECV && desc->CS.Reserved == 0 &&
           (*data = recent_region(nic, vi, segment->Handle, segment->Data.Address, segment->Length));
}

/* The VIP_STATUS_OP_* value for a descriptor of the send queue. */
ALWAYS_INLINE uint32_t desc_send_op(const VIP_DESCRIPTOR *desc)
{
    static const uint32_t ops[] = {VIP_STATUS_OP_SEND, VIP_STATUS_OP_RDMA_WRITE, VIP_STATUS_OP_RDMA_READ,
                                   VIP_STATUS_OP_SEND};
    return ops[desc->CS.Control & VIP_CONTROL_OP_MASK];
}

ALWAYS_INLINE bool work_is_rdma(const struct work *work)
{
    const uint32_t op = work->status & VIP_STATUS_OP_MASK;
    return op == VIP_STATUS_OP_RDMA_WRITE || op == VIP_STATUS_OP_RDMA_READ;
}

/*
 * ARMCI, whose VIs have no tag, posts receives that run past their region and relies on its messages being shorter. On
 * such a VI the last segment of a receive ends with its region.
 */
ALWAYS_INLINE bool work_may_overhang(const struct vi *vi, const struct work *work, unsigned index)
{
    return !vi->ptag && work->queue->is_recv && index + 1 == work->segments;
}

/* Checks what all descriptors have in common and fills @out, which starts empty. */
ALWAYS_INLINE uint32_t work_gather(const struct vi *vi, const struct work *work, struct pieces *out)
{
    if (!work->home)
        return VIP_STATUS_PROTECTION_ERROR;
    const VIP_CONTROL_SEGMENT *control = &work->desc->CS;
    if ((control->Control & VIP_CONTROL_RESERVED) || control->Reserved || work->segments > MAX_SEGMENTS)
        return VIP_STATUS_FORMAT_ERROR;

    struct region *region = work->home; /* data is often beside its descriptor, or beside the piece before */
    for (unsigned i = work_is_rdma(work); i < work->segments; i++) {
        VIP_DATA_SEGMENT segment = desc_segments(work->desc)[i].Local;
        if (segment.Length == 0)
            continue;
        if (segment.Handle != region->key)
            region = region_find(vi->handle.nic, segment.Handle);
        if (!region || !region_admits(region, vi->ptag))
            return VIP_STATUS_PROTECTION_ERROR;
        const uintptr_t start = (uintptr_t)segment.Data.Address;
        if (!region_covers(region, start, segment.Length)) {
            if (!work_may_overhang(vi, work, i) || !region_covers(region, start, 1))
                return VIP_STATUS_PROTECTION_ERROR;
            segment.Length = (VIP_UINT32)(region->start + region->len - start);
        }
        if (!out->region)
            out->region = region;
        out->scattered |= region != out->region;
        out->iov[out->count++] = (struct iovec){segment.Data.Address, segment.Length};
        out->len += segment.Length;
    }
    return 0;
}

ALWAYS_INLINE uint32_t work_check_recv(const struct vi *vi, const struct work *work, struct pieces *out)
{
    if (work->home && (work->desc->CS.Control & VIP_CONTROL_OP_MASK) != VIP_CONTROL_OP_SENDRECV)
        return VIP_STATUS_FORMAT_ERROR;
    return work_gather(vi, work, out);
}

ALWAYS_INLINE uint32_t work_check_send(const struct vi *vi, const struct work *work, struct pieces *out)
{
    if (!work->home)
        return VIP_STATUS_PROTECTION_ERROR;
    const VIP_DESCRIPTOR *desc = work->desc;
    const unsigned op = desc->CS.Control & VIP_CONTROL_OP_MASK;
    if (op == VIP_CONTROL_OP_RESERVED || (op == VIP_CONTROL_OP_RDMAREAD && !vi_reliable(vi)))
        return VIP_STATUS_FORMAT_ERROR;
    if (work_is_rdma(work) &&
        (work->segments == 0 || work->segments > MAX_SEGMENTS || desc_segments(desc)->Remote.Reserved))
        return VIP_STATUS_FORMAT_ERROR;
    const uint32_t fault = work_gather(vi, work, out);
    if (fault)
        return fault;
    return out->len != desc->CS.Length || out->len > vi->attributes.MaxTransferSize ? VIP_STATUS_LENGTH_ERROR : 0;
}

ALWAYS_INLINE bool work_done(const struct work *work)
{
    return work->status & VIP_STATUS_DONE;
}

/* Notes which regions the engine may touch for @work, so that deregistering any other is quick. */
ALWAYS_INLINE void hold_data(struct nic *nic, struct work *work, const struct pieces *pieces)
{
    work->data = pieces->region;
    work->scattered = pieces->scattered;
    nic->scattered += work->scattered;
    if (work->data)
        work->data->posted++;
}

ALWAYS_INLINE void drop_data(struct nic *nic, struct work *work)
{
    nic->scattered -= work->scattered;
    if (work->data)
        work->data->posted--;
    work->data = NULL;
    work->scattered = false;
}

#endif
