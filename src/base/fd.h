/* SPDX-License-Identifier: BSD-2-Clause */
/* The library's descriptors. A child closes them all at fork(), or it would hide its parent's death. */
#ifndef VD_BASE_FD_H
#define VD_BASE_FD_H

/* Wrap every call that makes a close-on-exec descriptor. Returns @fd, or the negative errno of that call. */
int vd_fd_adopt(int fd);

/* Closes *@fd unless it is negative, and sets it to -1. */
void vd_fd_close(int *fd);

/* Rises in the child at each fork(): what was made under another value is the parent's. */
unsigned vd_fork_count(void);

#endif
