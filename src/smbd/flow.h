/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * One end's protocol state: what was negotiated, the credits, the message being reassembled and the keepalive.
 * It does no I/O and reads no clock. A function that checks a peer's message returns NULL, or what is wrong with it.
 */
#ifndef VD_SMBD_FLOW_H
#define VD_SMBD_FLOW_H

#include "smbd/wire.h"

#include <stdbool.h>

#define VD_SMBD_SIZE_MIN 128          /* of a receive */
#define VD_SMBD_FRAGMENTED_MIN 131072 /* of MaxFragmentedSize */
#define VD_SMBD_WINDOW_MIN 3          /* with fewer credits, two idle peers would trade grants for ever */

/* How far the reader has fallen behind. */
enum vd_smbd_pressure {
    VD_SMBD_OPEN,
    VD_SMBD_BEHIND, /* grant only the one credit that lets the peer grant in turn, or answer a keepalive */
    VD_SMBD_FULL,   /* grant nothing */
};

struct vd_smbd_flow {
    /* Our settings at first; negotiation lowers the sizes. */
    uint16_t credits_requested;
    uint16_t credits_max;
    uint32_t send_size;
    uint32_t receive_size;
    uint32_t max_receive_message;
    uint32_t max_send_message;
    uint32_t max_read_write;

    uint32_t send_credits;
    uint32_t peer_credits;
    uint16_t peer_target;
    bool target_rose;
    enum vd_smbd_pressure pressure; /* the owner's to set */
    uint32_t owed;                  /* bytes that the message being reassembled still lacks */
    bool answer_due;                /* the peer has asked for a message */
    bool probe_due;                 /* the owner has found the peer idle; any message from it clears this */
};

/* ---- negotiate.c ---- */

struct vd_smbd_request vd_smbd_flow_request(const struct vd_smbd_flow *flow);
/* The server's checks. If the request is refused with a response, that has a status; otherwise send nothing. */
const char *vd_smbd_flow_serve(struct vd_smbd_flow *flow, const struct vd_smbd_request *request,
                               struct vd_smbd_response *response);
/* The client's checks, but for the status. */
const char *vd_smbd_flow_check_response(const struct vd_smbd_flow *flow, const struct vd_smbd_response *response);
/* Takes the sizes and credits of an exchange, sound or not. */
void vd_smbd_flow_adopt(struct vd_smbd_flow *flow, bool server, const struct vd_smbd_request *request,
                        const struct vd_smbd_response *response);

/* ---- flow.c ---- */

/*
 * Sets *@header to the Data Transfer that is due, given the bytes @left of the first queued message or 0.
 * Returns false if none is due or none may go.
 */
bool vd_smbd_flow_next(const struct vd_smbd_flow *flow, uint32_t left, struct vd_smbd_transfer *header);
void vd_smbd_flow_sent(struct vd_smbd_flow *flow, const struct vd_smbd_transfer *header);

/* Checks and counts a Data Transfer of @len bytes. If it passes, its payload lies within them. */
const char *vd_smbd_flow_receive(struct vd_smbd_flow *flow, const struct vd_smbd_transfer *header, size_t len);
/* Counts one without checking it. */
void vd_smbd_flow_count(struct vd_smbd_flow *flow, const struct vd_smbd_transfer *header);

#endif
