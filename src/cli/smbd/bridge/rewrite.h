/* SPDX-License-Identifier: BSD-2-Clause */
/* Moves the data of SMB2 READ and WRITE between the message and an RDMA channel, for one connection. No I/O. */
#ifndef CLI_SMBD_BRIDGE_REWRITE_H
#define CLI_SMBD_BRIDGE_REWRITE_H

#include "../smb2.h"

#include <viaduct_smbd.h>

#define TCP_MESSAGE_MAX 0xFFFFFF /* the length that precedes a message on TCP has 24 bits */

enum rewrite_mode {
    REWRITE_TO_INLINE, /* the client is on SMB Direct, and we do the RDMA that it asks of the server */
    REWRITE_TO_RDMA,   /* the server is on SMB Direct, and does RDMA to buffers of ours */
};

struct rewrite_pending;

/* Zero it, and set the fields down to `owner`. */
struct rewriter {
    enum rewrite_mode mode;
    uint32_t send_limit;    /* of a message to the SMB Direct peer */
    uint32_t receive_limit; /* of one from it */
    uint32_t rdma_limit;
    /* REWRITE_TO_RDMA: registers a buffer and returns a handle, or NULL. */
    void *(*expose)(void *owner, void *buf, size_t len, unsigned right, const struct vd_smbd_descriptor **descriptors,
                    size_t *count);
    void (*withdraw)(void *handle);
    void *owner;

    uint16_t dialect;
    struct rewrite_pending *pending; /* rewritten requests that await their response */
    size_t pending_size;
    char error[256];
};

/* What to pass on. Zero it to begin with. */
struct rewritten {
    struct bytes message;
    /*
     * RDMA that must have finished before the message goes. For a request it is reads into the message, for a response
     * writes from the bytes that were given, which the caller keeps until then.
     */
    struct vd_smbd_rdma *rdmas;
    size_t rdma_count;
    uint32_t invalidate; /* the client's token, or 0 */
};

/* Each returns false, with the cause in `error`, if the connection must end. Clear *@out in either case. */
bool rewrite_request(struct rewriter *rewriter, const uint8_t *message, size_t len, struct rewritten *out);
bool rewrite_response(struct rewriter *rewriter, const uint8_t *message, size_t len, struct rewritten *out);

/* Whether so much awaits a response that further requests should wait. */
bool rewriter_full(const struct rewriter *rewriter);

void rewritten_clear(struct rewritten *rewritten);
void rewriter_clear(struct rewriter *rewriter);

#endif
