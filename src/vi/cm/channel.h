/* SPDX-License-Identifier: BSD-2-Clause */
/* A link while the connection manager owns it: whole, decoded packets from a peer that has proved what it must. */
#ifndef VD_VI_CM_CHANNEL_H
#define VD_VI_CM_CHANNEL_H

#include "vi/cm/auth.h"
#include "vi/cm/dial.h"

struct vd_channel;

/* Called from the worker's progress only. `up` and `packet` may make any call to the channel. */
struct vd_channel_handler {
    /* An outgoing channel is ready for vd_channel_open(). */
    void (*up)(struct vd_channel *channel);
    void (*packet)(struct vd_channel *channel, const struct vd_cm_packet *packet);
    /* The channel has failed, and has gone. May be NULL. */
    void (*lost)(void *owner, const struct vd_cause *cause);
};

struct vd_channel {
    /* The owner's, to set at any time. */
    const struct vd_channel_handler *handler;
    void *owner;
    struct vd_seat seat;

    /* Valid once it is up. */
    struct vd_link *link;
    struct vd_addr target; /* outgoing: as in struct vd_dial_result */
    enum vd_choice choice; /* likewise */

    struct vd_cm *cm;
    struct vd_dial *dial;
    struct vd_timer timer;
    bool jammed; /* a packet found no room */
    struct vd_auth auth;
    size_t inbox_len;
    uint8_t inbox[VD_CM_PACKET_MAX];
};

/* Each returns NULL if out of memory. vd_channel_adopt() takes @link over even then. */
struct vd_channel *vd_channel_dial(struct vd_cm *cm, const struct vd_dial_plan *plan,
                                   const struct vd_channel_handler *handler, void *owner);
struct vd_channel *vd_channel_adopt(struct vd_cm *cm, struct vd_link *link, const struct vd_channel_handler *handler,
                                    void *owner);

/* The channel is lost with -ETIMEDOUT at @deadline, which may be VD_NEVER. */
void vd_channel_expire(struct vd_channel *channel, uint64_t deadline);

/* Sends the first packet of an outgoing channel. */
void vd_channel_open(struct vd_channel *channel, struct vd_cm_packet *opening);
/* Returns whether @packet is on its way. If it is not, `lost` follows. */
bool vd_channel_send(struct vd_channel *channel, const struct vd_cm_packet *packet);

/* Each of these ends the channel with no upcall. */
void vd_channel_send_last(struct vd_channel *channel, const struct vd_cm_packet *packet);
void vd_channel_refuse(struct vd_channel *channel, enum vd_packet_type type, enum vd_refusal reason);
struct vd_link *vd_channel_detach(struct vd_channel *channel);
/* NULL is ignored. */
void vd_channel_free(struct vd_channel *channel);
void vd_channels_free(struct vd_roll *roll);

/* Seats @channel on @roll, and frees the oldest there if that makes more than @max. */
void vd_channel_crowd(struct vd_channel *channel, struct vd_roll *roll, size_t max);

/* Says why @packet, which is not the answer that was hoped for, ends an exchange. */
void vd_cm_unwanted(const struct vd_cm_packet *packet, struct vd_cause *out);

#endif
