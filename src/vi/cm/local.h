/* SPDX-License-Identifier: BSD-2-Clause */
/* Finds the listeners of this network namespace by the names of their abstract Unix sockets. */
#ifndef VD_VI_CM_LOCAL_H
#define VD_VI_CM_LOCAL_H

#include "base/addr.h"

/*
 * Shows that the listener at @addr has discriminators, for as long as the returned descriptor is open. A lookup asks
 * only those, so it neither disturbs nor waits for the others. Returns the descriptor or an error.
 */
int vd_local_mark(const struct vd_addr *addr);

/* Calls @found for each listener of any user, or each that is @marked, until it fails. Returns 0 or an error. */
int vd_local_scan(bool marked, int (*found)(const struct vd_addr *addr, void *arg), void *arg);

#endif
