/* SPDX-License-Identifier: BSD-2-Clause */
/* For writing out packets byte by byte. */
#ifndef TESTS_ENGINE_WIRE_BYTES_H
#define TESTS_ENGINE_WIRE_BYTES_H

#define U16(v) (uint8_t)(v), (uint8_t)((v) >> 8)
#define U32(v) U16(v), U16((v) >> 16)
#define U64(v) U32((uint64_t)(v)), U32((uint64_t)(v) >> 32)
#define SEGMENT(addr, len, key) U64(addr), U64(len), U32(key)
#define REPORT(kind, status, id, first) 12, 0, kind, status, U32(id), U64(first), U64(0)
#define BYTES(...) (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__})

#endif
