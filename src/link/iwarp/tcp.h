/* SPDX-License-Identifier: BSD-2-Clause */
/* The TCP socket under an iWARP link, and what the kernel knows of its peer. */
#ifndef VD_LINK_IWARP_TCP_H
#define VD_LINK_IWARP_TCP_H

#include "base/addr.h"

/* Each returns a non-blocking descriptor, or an error. @from may be NULL. */
int vd_tcp_connect(const struct vd_addr *addr, const struct vd_addr *from);
int vd_tcp_listen(const struct vd_addr *addr);

/* Sets up a connected socket so that the kernel ends it after about @timeout_ms of idle silence. Returns 0 or an error.
 */
int vd_tcp_tune(int fd, uint32_t timeout_ms);
/* Makes close() reset the connection. */
void vd_tcp_abort(int fd);

/* Each returns 0 or an error. The first also clears it. */
int vd_tcp_error(int fd);
int vd_tcp_local(int fd, struct vd_addr *out);
int vd_tcp_peer(int fd, struct vd_addr *out);

void vd_tcp_cork(int fd, bool on);
size_t vd_tcp_mss(int fd);
/* Whether a send would now make headway, or fail. */
bool vd_tcp_writable(int fd);

struct vd_tcp_health {
    size_t unacknowledged; /* bytes, with one for our FIN */
    bool closed;           /* that will not change any more */
    uint32_t silent_ms;    /* since the peer's kernel was heard, if it has left us without an answer; else 0 */
};

struct vd_tcp_health vd_tcp_health(int fd);

#endif
