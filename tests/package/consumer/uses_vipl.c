/* SPDX-License-Identifier: BSD-2-Clause */
/* A user's VIPL program, valid as C and as C++: it opens and closes the NIC. */
#include <vipl.h>

int main(void)
{
    VIP_NIC_HANDLE nic;
    return VipOpenNic("VINIC", &nic) != VIP_SUCCESS || VipCloseNic(nic) != VIP_SUCCESS;
}
