/* SPDX-License-Identifier: BSD-2-Clause */
/* The start of every link: the opening packet and, with a secret, the mutual proof. No I/O, clock or randomness. */
#ifndef VD_VI_CM_AUTH_H
#define VD_VI_CM_AUTH_H

#include "vi/cm/wire.h"

enum vd_auth_state {
    VD_AUTH_AWAIT_OPENING, /* the responder's first state */
    VD_AUTH_AWAIT_INITIATOR_PROOF,
    VD_AUTH_AWAIT_CHALLENGE,
    VD_AUTH_AWAIT_RESPONDER_PROOF,
    VD_AUTH_TRUSTED,
    VD_AUTH_FAILED,
    VD_AUTH_STATE_COUNT,
};

/* Zero it, and set `secret` and `nonce`. */
struct vd_auth {
    enum vd_auth_state state;
    const uint8_t *secret;          /* VD_SECRET_LEN bytes, or NULL */
    uint8_t nonce[VD_CM_NONCE_LEN]; /* ours: fresh and random, if there is a secret */
    uint8_t peer_nonce[VD_CM_NONCE_LEN];
    size_t opening_len;
    uint8_t opening[VD_CM_PACKET_MAX];
};

/* What the caller is to do about a packet, in this order. */
struct vd_auth_verdict {
    bool send; /* `reply`, which with a `status` is a refusal */
    int status;
    const char *why; /* with a `status` */
    bool deliver;    /* `packet`, whose sender has earned it */
    struct vd_cm_packet reply, packet;
};

/* Makes this side the initiator, and marks @opening for sending. */
void vd_auth_open(struct vd_auth *auth, struct vd_cm_packet *opening);

void vd_auth_receive(struct vd_auth *auth, const uint8_t *bytes, size_t len, struct vd_auth_verdict *out);

/* Returns the status that a CONN_REJECT or CONN_PEER_REJECT with @reason gives, and sets *@why. */
int vd_refusal_status(unsigned reason, const char **why);

#endif
