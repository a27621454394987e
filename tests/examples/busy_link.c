/* SPDX-License-Identifier: BSD-2-Clause */
/* Linked into an example, this takes the library's place and has every other vd_inject() find the link busy. */
#include <errno.h>
#include <viaduct.h>

int vd_inject(struct vd_conn *conn, const void *buf, size_t len)
{
    static unsigned calls;
    const struct iovec iov = {(void *)buf, len};
    const struct vd_send_args args = {.iov = &iov, .iov_count = 1, .flags = VD_INJECT};
    return calls++ % 2 == 0 ? -EAGAIN : vd_sendmsg(conn, &args);
}
