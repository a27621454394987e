/* SPDX-License-Identifier: BSD-2-Clause */
/* Compiles only if vipl.h stands alone, as C89 and as C++, with the layouts and numbers that VIA programs rely on. */
#include <vipl.h>

#include <stddef.h>

#define CHECK(name, condition) typedef char(name)[(condition) ? 1 : -1]

CHECK(descriptor_size, sizeof(VIP_DESCRIPTOR) == 64 && VIP_DESCRIPTOR_ALIGNMENT == 64);
CHECK(segment_sizes, sizeof(VIP_DATA_SEGMENT) == 16 && sizeof(VIP_ADDRESS_SEGMENT) == 16);
CHECK(member_names, offsetof(VIP_DESCRIPTOR, CS) == 0 && offsetof(VIP_DESCRIPTOR, DS) == 32);
CHECK(older_member_names, offsetof(VIP_DESCRIPTOR, Control) == 0 && offsetof(VIP_DESCRIPTOR, Data) == 32);
CHECK(next_handle, offsetof(VIP_CONTROL_SEGMENT, NextHandle) == 8);
CHECK(seg_count, offsetof(VIP_CONTROL_SEGMENT, SegCount) == 12 && offsetof(VIP_CONTROL_SEGMENT, Control) == 14);
CHECK(immediate, offsetof(VIP_CONTROL_SEGMENT, Reserved) == 16 && offsetof(VIP_CONTROL_SEGMENT, ImmediateData) == 20);
CHECK(status, offsetof(VIP_CONTROL_SEGMENT, Length) == 24 && offsetof(VIP_CONTROL_SEGMENT, Status) == 28);
CHECK(host_address, offsetof(VIP_NET_ADDRESS, HostAddress) == 4);
CHECK(integers, sizeof(VIP_MEM_HANDLE) == 4 && sizeof(VIP_ULONG) == sizeof(unsigned long));
CHECK(infinite, VIP_INFINITE == 0xFFFFFFFFUL);
CHECK(return_codes, VIP_DESCRIPTOR_ERROR == 11 && VIP_NO_MATCH == 14 && VIP_ERROR_NOT_SUPPORTED == 16);
CHECK(states, VIP_STATE_CONNECTED == 1 && VIP_STATE_CONNECT_PENDING == 2 && VIP_STATE_ERROR == 3);
CHECK(error_codes, VIP_ERROR_CONN_LOST == 1 && VIP_ERROR_RDMAR_PROT == 7 && VIP_ERROR_CATASTROPHIC == 10);
CHECK(status_bits, (VIP_STATUS_DONE ^ VIP_STATUS_ERROR_MASK ^ VIP_STATUS_OP_MASK ^ VIP_STATUS_IMMEDIATE ^
                    VIP_STATUS_RESERVED) == 0xFFFFFFFFUL);

#ifdef __cplusplus
extern "C" VIP_RETURN VipCloseNic(VIP_NIC_HANDLE); /* conflicts unless the header gives it C linkage */
#endif

VIP_RETURN look_up(IN VIP_NIC_HANDLE nic, OUT struct _VIP_NET_ADDRESS *address);
