/* SPDX-License-Identifier: BSD-2-Clause */
/* Fuzzes the libfabric provider's names, which arrive in connection requests: what decodes must survive a round trip.
 */
#include "fabric/name.h"

#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vf_name name, again;
    struct vf_key key, key_again;
    char text[VF_NAME_TEXT_MAX];
    const int len = vf_name_decode(data, size, &name);
    if (len < 0)
        return 0;
    if ((size_t)len > size || vf_name_encode(&name, &key) != (size_t)len || vf_name_decode(&key, len, &again) != len)
        abort();
    vf_name_encode(&again, &key_again);
    if (memcmp(&key, &key_again, sizeof(key)) != 0 || strlen(vf_name_text(&name, text)) + 1 >= sizeof(text))
        abort();
    return 0;
}
