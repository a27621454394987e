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

#define VD_ADDRS_PER_NAME 16 /* addresses of one name that are used */

extern const char *const vd_link_names[VD_LINK_RDMA + 1];

/* What a text says, before any name is looked up. */
struct vd_addr_spec {
    struct vd_addr addr; /* only its link, if there is a name */
    char name[256];      /* or "" */
    uint16_t port;
};

/* Returns the bytes used of the @size at @packed, or -EINVAL. */
int vd_addr_unpack(const void *packed, size_t size, struct vd_addr *out);
/* Returns the bytes written: none for an address that is not set. */
size_t vd_addr_pack(const struct vd_addr *addr, uint8_t out[VD_ADDR_MAX]);
/* Returns NULL, or a sentence on what is wrong with @text. */
const char *vd_addr_scan(const char *text, uint16_t default_port, struct vd_addr_spec *out);
/* As vd_addr_parse(), into 1 to @max entries. Returns their number, or an error. */
int vd_addr_resolve(const char *text, uint16_t default_port, struct vd_addr *out, size_t max, const char **why);
/* Returns @text. */
const char *vd_addr_text(const struct vd_addr *addr, char text[VD_ADDR_TEXT_MAX]);
/* Returns 0, -EAFNOSUPPORT, or -EINVAL for a Unix address with no path. */
int vd_addr_import(const struct sockaddr *sockaddr, struct vd_addr *out);
/* Fills a caller's buffer by the rule for *@size in viaduct.h. Returns 0, -ERANGE or -EINVAL. */
int vd_addr_deliver(const void *result, size_t len, void *to, size_t *size);

socklen_t vd_addr_socklen(const struct vd_addr *addr);
uint16_t vd_addr_port(const struct vd_addr *addr);
void vd_addr_set_port(struct vd_addr *addr, uint16_t port);
/* Turns ::ffff:a.b.c.d into a.b.c.d. */
void vd_addr_unmap(struct vd_addr *addr);
bool vd_addr_is_wildcard(const struct vd_addr *addr);
bool vd_addr_is_loopback(const struct vd_addr *addr);
/* Equal but for port and link. */
bool vd_addr_same_host(const struct vd_addr *a, const struct vd_addr *b);
/* Whether this network namespace has the address. */
bool vd_addr_is_local(const struct vd_addr *addr);

#endif
