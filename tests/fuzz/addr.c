/* SPDX-License-Identifier: BSD-2-Clause */
/* Fuzzes addresses as text and as packed bytes. Names are scanned but never looked up. */
#include "base/addr.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void check_text_comes_back(const struct vd_addr *addr)
{
    char text[VD_ADDR_TEXT_MAX];
    struct vd_addr_spec spec;
    uint8_t packed[2][VD_ADDR_MAX];
    const size_t len = vd_addr_pack(addr, packed[0]);
    if (vd_addr_scan(vd_addr_text(addr, text), 0, &spec) || vd_addr_pack(&spec.addr, packed[1]) != len ||
        memcmp(packed[0], packed[1], len) != 0)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup(size > 0 ? (const char *)data : "", size);
    struct vd_addr_spec spec;
    if (text && !vd_addr_scan(text, 1, &spec) && spec.name[0] == '\0')
        check_text_comes_back(&spec.addr);
    free(text);

    struct vd_addr addr;
    for (int len; (len = vd_addr_unpack(data, size, &addr)) > 0; data += len, size -= (size_t)len) {
        uint8_t packed[VD_ADDR_MAX];
        if (vd_addr_pack(&addr, packed) != (size_t)len || memcmp(packed, data, (size_t)len) != 0)
            abort();
        vd_addr_unmap(&addr);
        /* A path that ends in white space cannot be typed. */
        if (addr.any.sa_family != AF_UNIX || data[len - 1] > ' ')
            check_text_comes_back(&addr);
    }
    return 0;
}
