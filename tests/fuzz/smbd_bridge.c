/* SPDX-License-Identifier: BSD-2-Clause */
/* Feeds the bridge's rewriter requests and responses, each after two bytes that give its direction and length. */
#include "cli/smbd/bridge/rewrite.h"

#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : abort())

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void *expose(void *owner, void *buf, size_t len, unsigned right, const struct vd_smbd_descriptor **descriptors,
                    size_t *count)
{
    (void)owner, (void)buf, (void)right;
    struct vd_smbd_descriptor *descriptor = must_have(malloc(sizeof(*descriptor)));
    *descriptor = (struct vd_smbd_descriptor){.token = 1, .length = len};
    *descriptors = descriptor;
    *count = 1;
    return descriptor;
}

/* The same parts must come out in the same order, the signed ones untouched. */
static void compare(const uint8_t *message, size_t len, const struct bytes *out)
{
    if (smb2_kind(message, len) != SMB2_PLAIN) {
        CHECK(out->len == len && memcmp(out->data, message, len) == 0);
        return;
    }
    for (size_t from = 0, to = 0; from < len;) {
        struct smb2_part before, after;
        CHECK(smb2_next(message, len, &from, &before) && smb2_next(out->data, out->len, &to, &after));
        CHECK(before.id == after.id && before.command == after.command && before.last == after.last);
        CHECK(!(before.flags & SMB2_SIGNED) ||
              (before.len == after.len && memcmp(before.at, after.at, after.len) == 0));
    }
}

static bool feed(struct rewriter *rewriter, bool response, const uint8_t *message, size_t len)
{
    struct rewritten out = {0};
    const bool passed = (response ? rewrite_response : rewrite_request)(rewriter, message, len, &out);
    if (passed) {
        const uint8_t *base = response ? message : out.message.data;
        for (size_t i = 0; i < out.rdma_count; i++) {
            const uint8_t *buf = out.rdmas[i].buf;
            CHECK(buf >= base && buf + out.rdmas[i].len <= base + (response ? len : out.message.len));
        }
        CHECK(response != (rewriter->mode == REWRITE_TO_INLINE) || out.message.len <= rewriter->send_limit);
        compare(message, len, &out.message);
    }
    rewritten_clear(&out);
    return passed;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 1)
        return 0;
    /* Small limits, so that short inputs reach them. */
    struct rewriter rewriter = {.mode = data[0] & 1,
                                .send_limit = 300,
                                .receive_limit = 600,
                                .rdma_limit = 70000,
                                .expose = expose,
                                .withdraw = free,
                                .dialect = data[0] & 2 ? 0 : SMB2_DIALECT_300};
    bool alive = true;
    for (size_t at = 1; alive && size - at >= 2;) {
        const uint8_t kind = data[at + 1];
        const size_t wanted = smb2_get(data + at, 2) & 0x3FF;
        at += 2;
        const size_t len = wanted < size - at ? wanted : size - at;
        uint8_t *copy = memcpy(must_have(malloc(len + !len)), data + at, len); /* so that a read beyond it is seen */
        if (len >= 4 && !(kind & 0x40))
            smb2_set(copy, 4, 0x424D53FE);
        alive = feed(&rewriter, kind & 0x80, copy, len);
        free(copy);
        at += len;
    }
    rewriter_clear(&rewriter);
    return 0;
}
