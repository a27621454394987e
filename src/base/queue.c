/* SPDX-License-Identifier: BSD-2-Clause */
/* The queue of completions. */
#include "base/queue.h"

#include <string.h>

static void release_all(struct vd_node *events)
{
    for (struct vd_node *node; (node = vd_list_pop(events));) {
        struct vd_event *event = VD_CONTAINER(node, struct vd_event, node);
        event->release(event);
    }
}

static void rewind_slots(struct vd_queue *queue)
{
    queue->first = queue->next = queue->slots;
    queue->end = queue->overflow_count ? queue->slots : queue->slots + VD_QUEUE_SLOTS;
}

void vd_queue_init(struct vd_queue *queue)
{
    vd_list_init(&queue->overflow);
    vd_list_init(&queue->delivered);
    queue->overflow_count = 0;
    rewind_slots(queue);
}

void vd_queue_clear(struct vd_queue *queue)
{
    release_all(&queue->delivered);
    release_all(&queue->overflow);
    vd_queue_init(queue);
}

static void add_to_list(struct vd_queue *queue, struct vd_event *event, bool last)
{
    event->last = last;
    vd_list_append(&queue->overflow, &event->node);
    queue->overflow_count++;
    queue->end = queue->next;
}

void vd_queue_add(struct vd_queue *queue, struct vd_event *event)
{
    if (vd_queue_has_slot(queue)) {
        *queue->next++ = event->completion;
        event->release(event);
    } else {
        add_to_list(queue, event, false);
    }
}

void vd_queue_add_last(struct vd_queue *queue, struct vd_event *event)
{
    add_to_list(queue, event, true);
}

static VD_NOINLINE int take_from_list(struct vd_queue *queue, struct vd_completion *out, int max)
{
    int count = 0;
    for (struct vd_node *node; count < max && (node = vd_list_pop(&queue->overflow));) {
        struct vd_event *event = VD_CONTAINER(node, struct vd_event, node);
        queue->overflow_count--;
        out[count++] = event->completion;
        if (event->last)
            vd_list_append(&queue->delivered, node);
        else
            event->release(event);
    }
    return count;
}

int vd_queue_take(struct vd_queue *queue, struct vd_completion *out, int max)
{
    if (max <= 0)
        return 0;
    if (VD_UNLIKELY(!vd_list_empty(&queue->delivered)))
        release_all(&queue->delivered);

    const struct vd_completion *first = queue->first;
    int count = (int)vd_min(queue->next - first, max);
    if (count == 1)
        *out = *first;
    else
        memcpy(out, first, count * sizeof(*out));
    queue->first += count;
    if (queue->first == queue->next) {
        if (VD_UNLIKELY(queue->overflow_count))
            count += take_from_list(queue, out + count, max - count);
        rewind_slots(queue);
    }
    return count;
}
