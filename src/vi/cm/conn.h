/* SPDX-License-Identifier: BSD-2-Clause */
/* A connection as the connection manager sees it: its set-up, and afterwards what vd_conn_query() tells of that. */
#ifndef VD_VI_CM_CONN_H
#define VD_VI_CM_CONN_H

#include "vi/cm/listener.h"
#include "vi/cm/steps.h"
#include "vi/cm/survey.h"

/* How an outgoing connection looks for its other end. */
struct vd_search {
    struct vd_addr *targets; /* as the user gave them, with VIADUCT_LINK applied */
    size_t target_count;
    enum vd_choice forced; /* why the targets name their link, if they do */
    struct vd_seeker seeker;
    struct vd_addr *hits; /* listeners that have shown the discriminator */
    size_t hit_count, hits_tried;
    enum vd_link_kind moved_from; /* the link on which this listener sent us to another, or VD_LINK_AUTO */
    enum vd_choice choice;        /* for the link that came up last */
    struct vd_timer rest;         /* until the next search, peer to peer */
    uint32_t rest_ms;
    bool crossed; /* we have outranked a request of the peer's since this search began */
};

struct vd_cm_conn {
    struct vd_conn *conn;
    struct vd_cm *cm; /* not to be used in VD_CM_DONE */
    enum vd_cm_state state;
    struct vd_seat held;        /* among a listener's requests */
    struct vd_entry *entry;     /* peer to peer: where the other end's request finds us */
    struct vd_channel *channel; /* NULL between attempts */
    struct vd_timer deadline;
    uint32_t timeout_ms;
    struct vd_cause cause; /* what a failure would report */
    struct vd_search search;

    uint32_t flags; /* VD_CONN_* */
    struct vd_handshake ours, theirs;
    uint16_t their_flags;

    enum vd_link_kind link;
    enum vd_choice choice;
    bool isolated;
    uint8_t local_addr[VD_ADDR_MAX], peer_addr[VD_ADDR_MAX]; /* packed; the first byte is 0 until known */
};

/* ---- conn.c ---- */

extern const struct vd_channel_handler vd_cm_conn_handler;

/* Returns NULL if out of memory. Until the user has seen it, vd_conn_unref() undoes this. */
struct vd_cm_conn *vd_cm_conn_create(struct vd_cm *cm, enum vd_cm_state state);
/* Copies and checks a caller's options. Returns 0, or an error with a constant sentence in *@why. */
int vd_cm_read_opts(const struct vd_conn_opts *given, struct vd_conn_opts *out, const char **why);
/* Keeps what our side of the handshake needs of @opts. */
void vd_cm_conn_set_offer(struct vd_cm_conn *self, const struct vd_conn_opts *opts);
void vd_cm_conn_set_deadline(struct vd_cm_conn *self, int32_t timeout_ms);

/* Takes over @channel, on which @request came. */
void vd_cm_conn_adopt(struct vd_cm_conn *self, struct vd_channel *channel, const struct vd_cm_packet *request);
/* Keeps what the peer has said, for vd_conn_query(). */
void vd_cm_conn_hear(struct vd_cm_conn *self, const struct vd_cm_packet *packet);
bool vd_cm_conn_agrees(const struct vd_cm_conn *self, const struct vd_cm_packet *packet);
/* Our side of the handshake, for @link. */
struct vd_cm_packet vd_cm_conn_packet(const struct vd_cm_conn *self, enum vd_packet_type type,
                                      const struct vd_link *link);
void vd_cm_conn_send_accept(struct vd_cm_conn *self, enum vd_packet_type type);

/* Takes one step. Set `cause` first if it can fail the connection. */
void vd_cm_conn_event(struct vd_cm_conn *self, enum vd_cm_event event);

/* ---- accept.c ---- */

/* Takes over @channel and reports its @request with @context. Returns 0, or -ENOMEM having done neither. */
int vd_cm_conn_announce(struct vd_listener *listener, struct vd_channel *channel, const struct vd_cm_packet *request,
                        void *context);

/* ---- search.c ---- */

void vd_search_start(struct vd_cm_conn *self);
void vd_search_next(struct vd_cm_conn *self);
/* Follows the VD_REFUSAL_MOVE in `theirs`. */
void vd_search_move(struct vd_cm_conn *self);
void vd_search_rest(struct vd_cm_conn *self);
/* Drops the channel, the survey and the timer. */
void vd_search_stop(struct vd_cm_conn *self);
/* Sends the request on the channel that has come up. */
void vd_search_ask(struct vd_cm_conn *self);

/* ---- peer.c ---- */

/* Lets the other end find @self through @listener. Returns 0 or an error. */
int vd_peer_enter(struct vd_cm_conn *self, struct vd_listener *listener);
/* Takes over @channel, on which a CONN_PEER_REQ came. */
void vd_peer_match(struct vd_listener *listener, struct vd_channel *channel, const struct vd_cm_packet *request);

#endif
