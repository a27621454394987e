/* SPDX-License-Identifier: BSD-2-Clause */
/* Messages on the heap, and queues of them that know their size. */
#include "smbd/conn.h"

#include <stdlib.h>

struct vd_smbd_parcel *vd_smbd_parcel_create(size_t len)
{
    struct vd_smbd_parcel *parcel = malloc(sizeof(*parcel) + len);
    if (parcel)
        *parcel = (struct vd_smbd_parcel){.message = {.data = parcel->bytes, .len = len}};
    return parcel;
}

void vd_smbd_message_free(struct vd_smbd_message *message)
{
    if (message)
        free(VD_CONTAINER(message, struct vd_smbd_parcel, message));
}

void vd_smbd_queue_push(struct vd_smbd_queue *queue, struct vd_smbd_parcel *parcel)
{
    vd_list_append(&queue->parcels, &parcel->node);
    queue->count++;
    queue->size += sizeof(*parcel) + parcel->message.len;
}

struct vd_smbd_parcel *vd_smbd_queue_pop(struct vd_smbd_queue *queue)
{
    struct vd_node *node = vd_list_pop(&queue->parcels);
    if (!node)
        return NULL;
    struct vd_smbd_parcel *parcel = VD_CONTAINER(node, struct vd_smbd_parcel, node);
    queue->count--;
    queue->size -= sizeof(*parcel) + parcel->message.len;
    return parcel;
}

void vd_smbd_queue_clear(struct vd_smbd_queue *queue)
{
    while (queue->count > 0)
        free(vd_smbd_queue_pop(queue));
}
