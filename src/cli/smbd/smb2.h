/* SPDX-License-Identifier: BSD-2-Clause */
/* The little of SMB2 (MS-SMB2 2.2) that the commands need, and a buffer to build messages in. No I/O. */
#ifndef CLI_SMBD_SMB2_H
#define CLI_SMBD_SMB2_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SMB2_HEADER_LEN 64
#define SMB2_ECHO_LEN 68
#define SMB2_ECHO_STRIDE 72 /* in a compound */
#define SMB2_DIALECT_300 0x0300
#define SMB2_STATUS_PENDING 0x00000103U

enum smb2_command { SMB2_NEGOTIATE = 0, SMB2_READ = 8, SMB2_WRITE = 9, SMB2_ECHO = 13 };
enum smb2_flag { SMB2_RESPONSE = 1, SMB2_ASYNC = 2, SMB2_SIGNED = 8 };
enum smb2_kind { SMB2_PLAIN, SMB2_ENCRYPTED, SMB2_COMPRESSED, SMB2_OTHER };

/* Zero it to begin with. Running out of memory ends the command. */
struct bytes {
    uint8_t *data;
    size_t len, capacity;
};

/* Appends @len bytes, or zeros if @from is NULL, and returns where they are until the next append. */
uint8_t *bytes_add(struct bytes *bytes, const void *from, size_t len);
void bytes_free(struct bytes *bytes);
void *must_have(void *allocated);

/* Little-endian fields of @width bytes. */
uint64_t smb2_get(const uint8_t *at, size_t width);
void smb2_set(uint8_t *at, size_t width, uint64_t value);

/* One request or response of a compound. */
struct smb2_part {
    const uint8_t *at;
    size_t len; /* with its padding */
    bool last;
    uint16_t command, credits;
    uint32_t status, flags;
    uint64_t id;
};

enum smb2_kind smb2_kind(const uint8_t *message, size_t len);

/* Reads the part at *@offset and moves on; *@offset is @len after the last. Returns false if it is malformed. */
bool smb2_next(const uint8_t *message, size_t len, size_t *offset, struct smb2_part *part);

/* Pads the part that begins at @start and ends @out, and points it at the one that will follow. */
void smb2_chain(struct bytes *out, size_t start);

/* Requests that need no login. A NEGOTIATE offers every dialect, and has message id 0. */
void smb2_add_negotiate(struct bytes *out, const uint8_t guid[16]);
void smb2_add_echo(struct bytes *out, uint64_t id, uint16_t credits);

/* Returns the dialect if @part is a successful NEGOTIATE response, or else 0. */
uint16_t smb2_dialect(const struct smb2_part *part);

#endif
