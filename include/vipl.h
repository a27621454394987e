/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * VIPL 1.0, the API of the Virtual Interface Architecture, on Viaduct. Link with -lvipl.
 *
 * These rules hold for every call unless its comment says otherwise:
 *  - Any thread may make it at any time, a handler included. It does not block.
 *  - It returns VIP_SUCCESS, or VIP_INVALID_PARAMETER for a null pointer or a handle that is not live.
 *  - A time-out is in milliseconds. 0 returns at once; VIP_INFINITE or more never expires.
 *  - Tags, regions, VIs and completion queues work only with others made through the same NIC handle.
 *  - No handle is live in a child after fork(); the child may open the NIC itself.
 */
#ifndef VIPL_H
#define VIPL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Basic types ---- */

#ifndef IN
#define IN
#endif
#ifndef OUT
#define OUT
#endif

typedef void *VIP_PVOID;
typedef int VIP_BOOLEAN;
typedef char VIP_CHAR;
typedef unsigned char VIP_UCHAR;
typedef unsigned short VIP_USHORT;
typedef unsigned long VIP_ULONG;
typedef uint8_t VIP_UINT8;
typedef uint16_t VIP_UINT16;
typedef uint32_t VIP_UINT32;
typedef uint64_t VIP_UINT64;

typedef VIP_PVOID VIP_NIC_HANDLE;
typedef VIP_PVOID VIP_VI_HANDLE;
typedef VIP_PVOID VIP_CQ_HANDLE;
typedef VIP_PVOID VIP_CONN_HANDLE;
typedef VIP_PVOID VIP_PROTECTION_HANDLE;
typedef VIP_PVOID VIP_QOS;         /* a number below 2^32 that is only compared; usually 0 */
typedef VIP_UINT32 VIP_MEM_HANDLE; /* never 0; a peer uses it as it is */

#define VIP_TRUE 1
#define VIP_FALSE 0
#define VIP_INFINITE 0xFFFFFFFFUL

typedef enum _VIP_RETURN {
    VIP_SUCCESS,
    VIP_NOT_DONE,
    VIP_INVALID_PARAMETER,
    VIP_ERROR_RESOURCE,
    VIP_TIMEOUT,
    VIP_REJECT,
    VIP_INVALID_RELIABILITY_LEVEL,
    VIP_INVALID_MTU,
    VIP_INVALID_QOS,
    VIP_INVALID_PTAG,
    VIP_INVALID_RDMAREAD,
    VIP_DESCRIPTOR_ERROR,
    VIP_INVALID_STATE,
    VIP_ERROR_NAMESERVICE,
    VIP_NO_MATCH,
    VIP_NOT_REACHABLE,
    VIP_ERROR_NOT_SUPPORTED
} VIP_RETURN;
#define VIP_ERROR_NOT_SUPPORTED VIP_ERROR_NOT_SUPPORTED /* programs test for it with #ifndef */

typedef VIP_USHORT VIP_RELIABILITY_LEVEL;
#define VIP_SERVICE_UNRELIABLE 0x1         /* an error costs one message, and the connection lives on */
#define VIP_SERVICE_RELIABLE_DELIVERY 0x2  /* once, intact and in order; any error breaks the connection */
#define VIP_SERVICE_RELIABLE_RECEPTION 0x4 /* the same, and a send completes once it is in the target's memory */

/* ---- Descriptors ---- */

#define VIP_DESCRIPTOR_ALIGNMENT 64

/* CS.Control */
#define VIP_CONTROL_OP_SENDRECV 0x0
#define VIP_CONTROL_OP_RDMAWRITE 0x1
#define VIP_CONTROL_OP_RDMAREAD 0x2
#define VIP_CONTROL_OP_RESERVED 0x3
#define VIP_CONTROL_OP_MASK 0x3
#define VIP_CONTROL_IMMEDIATE 0x4 /* ImmediateData travels too; with it an RDMA write uses up a receive */
#define VIP_CONTROL_QFENCE 0x8    /* start only after earlier RDMA reads have finished */
#define VIP_CONTROL_RESERVED 0xFFF0

/* CS.Status */
#define VIP_STATUS_DONE 0x1
#define VIP_STATUS_FORMAT_ERROR 0x2        /* a bad operation, reserved field or segment count */
#define VIP_STATUS_PROTECTION_ERROR 0x4    /* a local segment has a bad handle, range or tag */
#define VIP_STATUS_LENGTH_ERROR 0x8        /* a wrong or excessive Length, or a message that did not fit */
#define VIP_STATUS_PARTIAL_ERROR 0x10      /* the transfer was cut short */
#define VIP_STATUS_DESC_FLUSHED_ERROR 0x20 /* the VI was not connected, or ceased to be */
#define VIP_STATUS_TRANSPORT_ERROR 0x40    /* the link failed */
#define VIP_STATUS_RDMA_PROT_ERROR 0x80    /* the target refused the RDMA access */
#define VIP_STATUS_REMOTE_DESC_ERROR 0x100 /* the peer's receive was missing, too small or invalid */
#define VIP_STATUS_ERROR_MASK 0x1FE
#define VIP_STATUS_OP_SEND 0x0
#define VIP_STATUS_OP_RECEIVE 0x10000
#define VIP_STATUS_OP_RDMA_WRITE 0x20000
#define VIP_STATUS_OP_REMOTE_RDMA_WRITE 0x30000
#define VIP_STATUS_OP_RDMA_READ 0x40000
#define VIP_STATUS_OP_MASK 0x70000
#define VIP_STATUS_IMMEDIATE 0x80000 /* ImmediateData has arrived */
#define VIP_STATUS_RESERVED 0xFFF0FE00

typedef union _VIP_PVOID64 {
    VIP_UINT64 AddressBits;
    VIP_PVOID Address;
} VIP_PVOID64;

typedef struct _VIP_CONTROL_SEGMENT {
    VIP_PVOID64 Next; /* this and NextHandle may hold anything */
    VIP_MEM_HANDLE NextHandle;
    VIP_UINT16 SegCount; /* an address segment counts */
    VIP_UINT16 Control;
    VIP_UINT32 Reserved; /* 0 */
    VIP_UINT32 ImmediateData;
    VIP_UINT32 Length; /* send queue: the sum of the data segments; receive queue: set to the bytes received */
    VIP_UINT32 Status; /* cleared on posting and written last, so a program may spin on it */
} VIP_CONTROL_SEGMENT;

/* The target of an RDMA operation, as its owner addresses it. */
typedef struct _VIP_ADDRESS_SEGMENT {
    VIP_PVOID64 Data;
    VIP_MEM_HANDLE Handle;
    VIP_UINT32 Reserved; /* 0 */
} VIP_ADDRESS_SEGMENT;

typedef struct _VIP_DATA_SEGMENT {
    VIP_PVOID64 Data;
    VIP_MEM_HANDLE Handle;
    VIP_UINT32 Length;
} VIP_DATA_SEGMENT;

typedef union _VIP_DESCRIPTOR_SEGMENT {
    VIP_ADDRESS_SEGMENT Remote;
    VIP_DATA_SEGMENT Local;
} VIP_DESCRIPTOR_SEGMENT;

/*
 * 64 bytes, aligned to 64, in registered memory. Further segments follow DS[1] directly. In an RDMA operation DS[0] is
 * the address segment. `Control` and `Data` are the names that early programs use.
 */
__extension__ typedef struct _VIP_DESCRIPTOR {
    union {
        VIP_CONTROL_SEGMENT CS;
        VIP_CONTROL_SEGMENT Control;
    };
    union {
        VIP_DESCRIPTOR_SEGMENT DS[2];
        VIP_DATA_SEGMENT Data[2];
    };
} VIP_DESCRIPTOR;

/* ---- The NIC ---- */

typedef struct _VIP_NIC_ATTRIBUTES {
    VIP_CHAR Name[64];
    VIP_ULONG HardwareVersion;
    VIP_ULONG ProviderVersion;
    VIP_UINT16 NicAddressLen;
    const VIP_UINT8 *LocalNicAddress; /* lasts until VipCloseNic() */
    VIP_BOOLEAN ThreadSafe;
    VIP_UINT16 MaxDiscriminatorLen;
    VIP_ULONG MaxRegisterBytes;
    VIP_ULONG MaxRegisterRegions;
    VIP_ULONG MaxRegisterBlockBytes;
    VIP_ULONG MaxVI;
    VIP_ULONG MaxDescriptorsPerQueue;
    VIP_ULONG MaxSegmentsPerDesc;
    VIP_ULONG MaxCQ;
    VIP_ULONG MaxCQEntries;
    VIP_ULONG MaxTransferSize;
    VIP_ULONG NativeMTU;
    VIP_ULONG MaxPtags;
    VIP_RELIABILITY_LEVEL ReliabilityLevelSupport;
    VIP_RELIABILITY_LEVEL RDMAReadSupport; /* the levels that can read */
} VIP_NIC_ATTRIBUTES;

/* Allocate room for the host's bytes and, directly after them, the discriminator's. */
typedef struct _VIP_NET_ADDRESS {
    VIP_UINT16 HostAddressLen;
    VIP_UINT16 DiscriminatorLen;
    VIP_UINT8 HostAddress[1];
} VIP_NET_ADDRESS;

#define VIP_SMI_AUTODISCOVERY 1

typedef struct _VIP_AUTODISCOVERY_LIST {
    VIP_ULONG NumberOfHops;
    VIP_NET_ADDRESS **ADAddrArray; /* lasts until VipCloseNic() */
    VIP_ULONG NumAdAddrs;
} VIP_AUTODISCOVERY_LIST;

/**
 * Open the NIC @DeviceName. `/dev/via_IFACE` is the network interface IFACE. `VINIC`, `VINIC0`, `nic0`, `/dev/via0` and
 * `/dev/clanvi0` are the interface that $VIADUCT_IFACE names, or else `lo`, which reaches this host only. Each call
 * gives a new handle.
 * Return: VIP_INVALID_PARAMETER for an unknown device; VIP_ERROR_RESOURCE, also for a bad VIADUCT_* setting.
 */
VIP_RETURN VipOpenNic(const VIP_CHAR *DeviceName, VIP_NIC_HANDLE *NicHandle);

/**
 * Release all that was made through @NicHandle. Calls that are blocked on it return VIP_INVALID_PARAMETER; no other may
 * be under way. Blocks until a running handler has returned and completed sends are safely on their way.
 */
VIP_RETURN VipCloseNic(VIP_NIC_HANDLE NicHandle);

/** Describe the NIC. The values never change. */
VIP_RETURN VipQueryNic(VIP_NIC_HANDLE NicHandle, VIP_NIC_ATTRIBUTES *NicAttribs);

/** With VIP_SMI_AUTODISCOVERY, fill the VIP_AUTODISCOVERY_LIST at @SysManInfo. It lists this host alone. */
VIP_RETURN VipQuerySystemManagementInfo(VIP_NIC_HANDLE NicHandle, VIP_ULONG InfoType, VIP_PVOID SysManInfo);

/* ---- Asynchronous errors ---- */

typedef enum _VIP_RESOURCE_CODE {
    VIP_RESOURCE_NIC,
    VIP_RESOURCE_VI,
    VIP_RESOURCE_CQ,
    VIP_RESOURCE_DESCRIPTOR
} VIP_RESOURCE_CODE;

typedef enum _VIP_ERROR_CODE {
    VIP_ERROR_POST_DESC,      /* a descriptor was misaligned or outside its region, and was not queued */
    VIP_ERROR_CONN_LOST,      /* the connection has ended, and the VI is in VIP_STATE_ERROR */
    VIP_ERROR_RECVQ_EMPTY,    /* a message found no receive */
    VIP_ERROR_VI_OVERRUN,     /* the queue was full, and the descriptor was not queued */
    VIP_ERROR_RDMAW_PROT,     /* the peer's RDMA write was refused */
    VIP_ERROR_RDMAW_DATA,     /* not raised: corruption ends the connection */
    VIP_ERROR_RDMAW_ABORT,    /* not raised: only the end of the connection cuts a write short */
    VIP_ERROR_RDMAR_PROT,     /* the peer's RDMA read was refused */
    VIP_ERROR_COMP_PROT,      /* a descriptor was deregistered while posted, so its Status was not written */
    VIP_ERROR_RDMA_TRANSPORT, /* not raised: a failure of the link ends the connection */
    VIP_ERROR_CATASTROPHIC    /* a completion queue could grow no further and has lost entries */
} VIP_ERROR_CODE;

typedef struct _VIP_ERROR_DESCRIPTOR {
    VIP_NIC_HANDLE NicHandle;
    VIP_VI_HANDLE ViHandle;
    VIP_CQ_HANDLE CQHandle;
    VIP_DESCRIPTOR *DescriptorPtr;
    VIP_ULONG OpCode; /* VIP_STATUS_OP_* */
    VIP_RESOURCE_CODE ResourceCode;
    VIP_ERROR_CODE ErrorCode;
} VIP_ERROR_DESCRIPTOR;

/**
 * Have @Handler called for each error that no descriptor can carry. NULL restores the default, which only logs.
 * All handlers of a NIC handle run one at a time on a thread of the library's. They may block: transfers go on.
 * Return: VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipErrorCallback(VIP_NIC_HANDLE NicHandle, VIP_PVOID Context,
                            void (*Handler)(VIP_PVOID Context, VIP_ERROR_DESCRIPTOR *ErrorDesc));

/* ---- Memory ---- */

typedef struct _VIP_MEM_ATTRIBUTES {
    VIP_PROTECTION_HANDLE Ptag;
    VIP_BOOLEAN EnableRdmaWrite;
    VIP_BOOLEAN EnableRdmaRead;
} VIP_MEM_ATTRIBUTES;

/**
 * Create a protection tag. A VI reaches only the regions that have its tag, or all of them if its tag is NULL.
 * Return: VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipCreatePtag(VIP_NIC_HANDLE NicHandle, VIP_PROTECTION_HANDLE *Ptag);

/** Destroy @Ptag. Return: VIP_ERROR_RESOURCE while a VI or a region has it. */
VIP_RETURN VipDestroyPtag(VIP_NIC_HANDLE NicHandle, VIP_PROTECTION_HANDLE Ptag);

/**
 * Register @Length bytes, at least one, of any alignment. Regions may overlap; rights belong to the handle.
 * Return: VIP_INVALID_PTAG; VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipRegisterMem(VIP_NIC_HANDLE NicHandle, VIP_PVOID VirtualAddress, VIP_ULONG Length,
                          VIP_MEM_ATTRIBUTES *MemAttribs, VIP_MEM_HANDLE *MemoryHandle);

/**
 * Deregister the region that starts at @VirtualAddress. Nothing touches it afterwards: posted descriptors that use it
 * fail in their turn, and a transfer that is under way in it breaks its connection.
 */
VIP_RETURN VipDeregisterMem(VIP_NIC_HANDLE NicHandle, VIP_PVOID VirtualAddress, VIP_MEM_HANDLE MemoryHandle);

/** Change the tag and rights of the region that starts at @Address. Return: VIP_INVALID_PTAG. */
VIP_RETURN VipSetMemAttributes(VIP_NIC_HANDLE NicHandle, VIP_PVOID Address, VIP_MEM_HANDLE MemHandle,
                               VIP_MEM_ATTRIBUTES *MemAttribs);

/** Describe the region that starts at @Address. */
VIP_RETURN VipQueryMem(VIP_NIC_HANDLE NicHandle, VIP_PVOID Address, VIP_MEM_HANDLE MemHandle,
                       VIP_MEM_ATTRIBUTES *MemAttribs);

/* ---- VIs ---- */

typedef enum _VIP_VI_STATE {
    VIP_STATE_IDLE,
    VIP_STATE_CONNECTED,
    VIP_STATE_CONNECT_PENDING,
    VIP_STATE_ERROR
} VIP_VI_STATE;

/* The first three must be equal at both ends of a connection. The flags say what the peer may do. */
typedef struct _VIP_VI_ATTRIBUTES {
    VIP_RELIABILITY_LEVEL ReliabilityLevel;
    VIP_ULONG MaxTransferSize;
    VIP_QOS QoS;
    VIP_PROTECTION_HANDLE Ptag;
    VIP_BOOLEAN EnableRdmaWrite;
    VIP_BOOLEAN EnableRdmaRead;
} VIP_VI_ATTRIBUTES;

/**
 * Create an idle VI. Either completion queue may be NULL, and both may be the same.
 * Return: VIP_INVALID_RELIABILITY_LEVEL; VIP_INVALID_MTU; VIP_INVALID_QOS; VIP_INVALID_PTAG; VIP_INVALID_RDMAREAD if an
 * unreliable VI enables reads; VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipCreateVi(VIP_NIC_HANDLE NicHandle, VIP_VI_ATTRIBUTES *ViAttribs, VIP_CQ_HANDLE SendCQHandle,
                       VIP_CQ_HANDLE RecvCQHandle, VIP_VI_HANDLE *ViHandle);

/** Destroy a VI. Return: VIP_INVALID_STATE unless it is idle and both its queues are empty. */
VIP_RETURN VipDestroyVi(VIP_VI_HANDLE ViHandle);

/**
 * Change the attributes of a VI.
 * Return: as VipCreateVi(); VIP_INVALID_STATE if the level, MaxTransferSize or QoS changes on a VI that is not idle.
 */
VIP_RETURN VipSetViAttributes(VIP_VI_HANDLE ViHandle, VIP_VI_ATTRIBUTES *ViAttribs);

/** Describe a VI. A queue is empty once all its descriptors have been dequeued. */
VIP_RETURN VipQueryVi(VIP_VI_HANDLE ViHandle, VIP_VI_STATE *State, VIP_VI_ATTRIBUTES *ViAttribs,
                      VIP_BOOLEAN *ViSendQEmpty, VIP_BOOLEAN *ViRecvQEmpty);

/* ---- Connecting ---- */

/**
 * Block until a client asks for the discriminator of @LocalAddr, whose host part must be the NIC's. Give *@ConnHandle
 * to VipConnectAccept() or VipConnectReject(). @RemoteAddr needs room for the client's discriminator.
 * Return: VIP_TIMEOUT; VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipConnectWait(VIP_NIC_HANDLE NicHandle, VIP_NET_ADDRESS *LocalAddr, VIP_ULONG Timeout,
                          VIP_NET_ADDRESS *RemoteAddr, VIP_VI_ATTRIBUTES *RemoteViAttribs, VIP_CONN_HANDLE *ConnHandle);

/**
 * Connect an idle VI to the client of @ConnHandle. Blocks until the client confirms.
 * Return: VIP_TIMEOUT if the client has left. After VIP_INVALID_RELIABILITY_LEVEL, VIP_INVALID_MTU, VIP_INVALID_QOS or
 * VIP_INVALID_STATE the request still stands.
 */
VIP_RETURN VipConnectAccept(VIP_CONN_HANDLE ConnHandle, VIP_VI_HANDLE ViHandle);

/** Turn down a request. The client gets VIP_REJECT. */
VIP_RETURN VipConnectReject(VIP_CONN_HANDLE ConnHandle);

/**
 * Connect an idle VI to a VipConnectWait() that is in progress at @RemoteAddr. Blocks. @Timeout may not be 0.
 * Return: VIP_NO_MATCH, promptly, if nobody waits; VIP_REJECT; VIP_TIMEOUT; VIP_NOT_REACHABLE; VIP_INVALID_STATE, also
 * if another thread disconnects the VI meanwhile; VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipConnectRequest(VIP_VI_HANDLE ViHandle, VIP_NET_ADDRESS *LocalAddr, VIP_NET_ADDRESS *RemoteAddr,
                             VIP_ULONG Timeout, VIP_VI_ATTRIBUTES *RemoteViAttribs);

/**
 * Start to connect an idle VI to one whose owner makes the same call with the addresses swapped, earlier or later.
 * @Timeout may not be 0.
 * Return: VIP_INVALID_STATE; VIP_ERROR_RESOURCE.
 */
VIP_RETURN VipConnectPeerRequest(VIP_VI_HANDLE ViHandle, VIP_NET_ADDRESS *LocalAddr, VIP_NET_ADDRESS *RemoteAddr,
                                 VIP_ULONG Timeout);

/**
 * Report the outcome of VipConnectPeerRequest().
 * Return: VIP_NOT_DONE; VIP_TIMEOUT; VIP_INVALID_RELIABILITY_LEVEL, VIP_INVALID_MTU or VIP_INVALID_QOS if the ends
 * differ; VIP_NOT_REACHABLE; VIP_INVALID_STATE if there is no request.
 */
VIP_RETURN VipConnectPeerDone(VIP_VI_HANDLE ViHandle, VIP_VI_ATTRIBUTES *RemoteViAttribs);

/** Like VipConnectPeerDone(), but block until the request succeeds or fails. */
VIP_RETURN VipConnectPeerWait(VIP_VI_HANDLE ViHandle, VIP_VI_ATTRIBUTES *RemoteViAttribs);

/**
 * Make a VI idle, from any state, and complete all its descriptors. Sends that have completed are still delivered.
 * Blocks for up to a second while transfers that are under way finish.
 */
VIP_RETURN VipDisconnect(VIP_VI_HANDLE ViHandle);

/* ---- Transfers ---- */

/**
 * Queue a send, RDMA write or RDMA read. @MemoryHandle is the region of the descriptor itself. The descriptor and its
 * buffers are the library's until it completes. A fault shows in its Status or as an asynchronous error.
 * Return: VIP_ERROR_RESOURCE if memory runs out.
 */
VIP_RETURN VipPostSend(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR *DescriptorPtr, VIP_MEM_HANDLE MemoryHandle);

/** Like VipPostSend(), for a receive. It may be posted before connecting, and must be before its message arrives. */
VIP_RETURN VipPostRecv(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR *DescriptorPtr, VIP_MEM_HANDLE MemoryHandle);

/**
 * Dequeue the oldest descriptor of the send queue if it is complete.
 * Return: VIP_NOT_DONE; VIP_DESCRIPTOR_ERROR with the descriptor if it failed, or with NULL if the queue is empty.
 */
VIP_RETURN VipSendDone(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR **DescriptorPtr);

/** Like VipSendDone(), for the receive queue. */
VIP_RETURN VipRecvDone(VIP_VI_HANDLE ViHandle, VIP_DESCRIPTOR **DescriptorPtr);

/**
 * Like VipSendDone(), but block: spin briefly, then sleep.
 * Return: VIP_TIMEOUT; VIP_DESCRIPTOR_ERROR; VIP_ERROR_RESOURCE if the queue has a completion queue.
 */
VIP_RETURN VipSendWait(VIP_VI_HANDLE ViHandle, VIP_ULONG Timeout, VIP_DESCRIPTOR **DescriptorPtr);

/** Like VipSendWait(), for the receive queue. */
VIP_RETURN VipRecvWait(VIP_VI_HANDLE ViHandle, VIP_ULONG Timeout, VIP_DESCRIPTOR **DescriptorPtr);

/**
 * Have the next complete descriptor of the send queue dequeued and given to @Handler, once. See VipErrorCallback().
 * Return: VIP_DESCRIPTOR_ERROR if the queue is empty; VIP_ERROR_RESOURCE, also if it has a completion queue.
 */
VIP_RETURN VipSendNotify(VIP_VI_HANDLE ViHandle, VIP_PVOID Context,
                         void (*Handler)(VIP_PVOID Context, VIP_NIC_HANDLE NicHandle, VIP_VI_HANDLE ViHandle,
                                         VIP_DESCRIPTOR *DescriptorPtr));

/** Like VipSendNotify(), for the receive queue. */
VIP_RETURN VipRecvNotify(VIP_VI_HANDLE ViHandle, VIP_PVOID Context,
                         void (*Handler)(VIP_PVOID Context, VIP_NIC_HANDLE NicHandle, VIP_VI_HANDLE ViHandle,
                                         VIP_DESCRIPTOR *DescriptorPtr));

/* ---- Completion queues ---- */

/** Create a completion queue of at least @EntryCount entries. It grows as needed. Return: VIP_ERROR_RESOURCE. */
VIP_RETURN VipCreateCQ(VIP_NIC_HANDLE NicHandle, VIP_ULONG EntryCount, VIP_CQ_HANDLE *CQHandle);

/** Make room for @EntryCount entries, keeping those present. Return: VIP_ERROR_RESOURCE. */
VIP_RETURN VipResizeCQ(VIP_CQ_HANDLE CQHandle, VIP_ULONG EntryCount);

/** Destroy a completion queue and cancel its notifications. Return: VIP_ERROR_RESOURCE while a VI uses it. */
VIP_RETURN VipDestroyCQ(VIP_CQ_HANDLE CQHandle);

/**
 * Take the oldest entry: it names a queue on which VipSendDone() or VipRecvDone() will now give a descriptor.
 * Return: VIP_NOT_DONE.
 */
VIP_RETURN VipCQDone(VIP_CQ_HANDLE CQHandle, VIP_VI_HANDLE *ViHandle, VIP_BOOLEAN *RecvQueue);

/** Like VipCQDone(), but block: spin briefly, then sleep. Return: VIP_TIMEOUT. */
VIP_RETURN VipCQWait(VIP_CQ_HANDLE CQHandle, VIP_ULONG Timeout, VIP_VI_HANDLE *ViHandle, VIP_BOOLEAN *RecvQueue);

/** Have the next entry taken and given to @Handler, once. See VipErrorCallback(). Return: VIP_ERROR_RESOURCE. */
VIP_RETURN VipCQNotify(VIP_CQ_HANDLE CQHandle, VIP_PVOID Context,
                       void (*Handler)(VIP_PVOID Context, VIP_NIC_HANDLE NicHandle, VIP_VI_HANDLE ViHandle,
                                       VIP_BOOLEAN RecvQueue));

/* ---- The name service ---- */

/** Start the name service, which is the system's resolver and needs no set-up. @NSInitInfo is ignored. */
VIP_RETURN VipNSInit(VIP_NIC_HANDLE NicHandle, VIP_PVOID NSInitInfo);

/**
 * Fill in the host part of @Address, and its length, from a name or an IPv4 address as text. Every name of this host
 * gives LocalNicAddress. @NameIndex picks among several addresses. Blocks while the name is looked up.
 * Return: VIP_ERROR_NAMESERVICE.
 */
VIP_RETURN VipNSGetHostByName(VIP_NIC_HANDLE NicHandle, const VIP_CHAR *Name, VIP_NET_ADDRESS *Address,
                              VIP_ULONG NameIndex);

/**
 * Write the name of the host of @Address. *@NameLen is the room at @Name, and becomes the name's length without its
 * NUL. Blocks while the name is looked up.
 * Return: VIP_INVALID_PARAMETER, with the room needed in *@NameLen, if it does not fit; VIP_ERROR_NAMESERVICE.
 */
VIP_RETURN VipNSGetHostByAddr(VIP_NIC_HANDLE NicHandle, VIP_NET_ADDRESS *Address, VIP_CHAR *Name, VIP_ULONG *NameLen);

/** Stop the name service. Addresses stay usable. */
VIP_RETURN VipNSShutdown(VIP_NIC_HANDLE NicHandle);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
