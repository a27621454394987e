/* SPDX-License-Identifier: BSD-2-Clause */
/* Turning a user's secret into the key that a worker keeps. */
#ifndef VD_BASE_SECRET_H
#define VD_BASE_SECRET_H

#include <stddef.h>
#include <stdint.h>

#define VD_SECRET_LEN 32

/* Returns 0, or -ENOKEY if the secret is empty or too long. */
int vd_secret_hash(const void *secret, size_t len, uint8_t key[VD_SECRET_LEN]);

/* The same from the file at @path. It also returns the error from reading that. */
int vd_secret_read(const char *path, uint8_t key[VD_SECRET_LEN]);

/* Returns what vd_secret_read() would, but takes nothing from a pipe or a device, which may give its bytes only once.
 */
int vd_secret_check(const char *path);

#endif
