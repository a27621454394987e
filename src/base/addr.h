/* SPDX-License-Identifier: BSD-2-Clause */
/* An address, unpacked for use inside the library. */
#ifndef VD_BASE_ADDR_H
#define VD_BASE_ADDR_H

#include "viaduct.h"

#include <netinet/in.h>
#include <stdbool.h>
#include <sys/un.h>

struct vd_addr {
    enum vd_link_kind link; /* the one it forces, or VD_LINK_AUTO */
    union {
        struct sockaddr any; /* sa_family is AF_UNSPEC in an address that is not set */
        struct sockaddr_in in;
        struct sockaddr_in6 in6;
        struct sockaddr_un un; /* a path with its NUL */
    };
};

/* Returns the bytes used of the @size at @packed, or -EINVAL. */
int vd_addr_unpack(const void *packed, size_t size, struct vd_addr *out);
/* Returns the bytes written. */
size_t vd_addr_pack(const struct vd_addr *addr, uint8_t out[VD_ADDR_MAX]);
/* As vd_addr_parse(), into at most @max entries. Returns their number, or an error. */
int vd_addr_resolve(const char *text, uint16_t default_port, struct vd_addr *out, size_t max, const char **why);
/* Returns @text. */
const char *vd_addr_text(const struct vd_addr *addr, char text[VD_ADDR_TEXT_MAX]);

socklen_t vd_addr_socklen(const struct vd_addr *addr);
uint16_t vd_addr_port(const struct vd_addr *addr);
void vd_addr_set_port(struct vd_addr *addr, uint16_t port);
bool vd_addr_is_wildcard(const struct vd_addr *addr);
/* Whether this network namespace has the address. */
bool vd_addr_is_local(const struct vd_addr *addr);

#endif
