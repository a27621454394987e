/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * An echo server and its client in VIPL. They find each other by NAME, a discriminator.
 *
 *     vipl_echo NAME              serves one client
 *     vipl_echo NAME HOST TEXT    sends TEXT and prints the reply
 */
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>
#include <vipl.h>

#define CHECK(call) check(call, #call)
#define TEXT_MAX 1024

/* Descriptors, like data, live in registered memory. */
static struct {
    _Alignas(VIP_DESCRIPTOR_ALIGNMENT) VIP_DESCRIPTOR send;
    VIP_DESCRIPTOR recv;
    char out[TEXT_MAX], in[TEXT_MAX];
} memory;

static VIP_NIC_HANDLE nic;
static VIP_NIC_ATTRIBUTES limits;
static VIP_MEM_HANDLE handle;
static VIP_VI_HANDLE vi;

static void check(VIP_RETURN result, const char *call)
{
    if (result != VIP_SUCCESS) {
        fprintf(stderr, "%s returned %d\n", call, result);
        exit(1);
    }
}

static VIP_DESCRIPTOR *describe(VIP_DESCRIPTOR *desc, void *buf, VIP_UINT32 len)
{
    desc->CS = (VIP_CONTROL_SEGMENT){.Control = VIP_CONTROL_OP_SENDRECV, .SegCount = 1, .Length = len};
    desc->DS[0].Local = (VIP_DATA_SEGMENT){.Data.Address = buf, .Handle = handle, .Length = len};
    return desc;
}

/* An address is the host's bytes and then the discriminator's. */
static VIP_NET_ADDRESS *new_address(const char *host, const char *name, size_t name_len)
{
    VIP_NET_ADDRESS *address = malloc(sizeof(*address) + limits.NicAddressLen + limits.MaxDiscriminatorLen);
    CHECK(address ? VipNSGetHostByName(nic, host, address, 0) : VIP_ERROR_RESOURCE);
    address->DiscriminatorLen = (VIP_UINT16)name_len;
    memcpy((char *)address + offsetof(VIP_NET_ADDRESS, HostAddress) + address->HostAddressLen, name, name_len);
    return address;
}

static void serve(VIP_NET_ADDRESS *local, VIP_NET_ADDRESS *client)
{
    VIP_VI_ATTRIBUTES theirs;
    VIP_CONN_HANDLE request;
    VIP_DESCRIPTOR *done;
    CHECK(VipConnectWait(nic, local, VIP_INFINITE, client, &theirs, &request));
    CHECK(VipConnectAccept(request, vi));
    CHECK(VipRecvWait(vi, VIP_INFINITE, &done));
    CHECK(VipPostSend(vi, describe(&memory.send, memory.in, done->CS.Length), handle));
    CHECK(VipSendWait(vi, VIP_INFINITE, &done));
}

static void ask(VIP_NET_ADDRESS *local, VIP_NET_ADDRESS *server, const char *text, size_t len)
{
    VIP_VI_ATTRIBUTES theirs;
    VIP_DESCRIPTOR *done;
    /* A request matches only a server that is already waiting. */
    VIP_RETURN connected = VipConnectRequest(vi, local, server, 10000, &theirs);
    for (int tries = 0; connected == VIP_NO_MATCH && tries < 100; tries++) {
        thrd_sleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
        connected = VipConnectRequest(vi, local, server, 10000, &theirs);
    }
    check(connected, "VipConnectRequest()");
    memcpy(memory.out, text, len);
    CHECK(VipPostSend(vi, describe(&memory.send, memory.out, (VIP_UINT32)len), handle));
    CHECK(VipSendWait(vi, VIP_INFINITE, &done));
    CHECK(VipRecvWait(vi, VIP_INFINITE, &done));
    printf("%.*s\n", (int)done->CS.Length, memory.in);
}

int main(int argc, char **argv)
{
    CHECK(VipOpenNic("VINIC", &nic));
    CHECK(VipQueryNic(nic, &limits));
    if ((argc != 2 && argc != 4) || strlen(argv[1]) > limits.MaxDiscriminatorLen || strlen(argv[argc - 1]) > TEXT_MAX) {
        fprintf(stderr, "usage: vipl_echo NAME [HOST TEXT], of at most %d and %d bytes\n", limits.MaxDiscriminatorLen,
                TEXT_MAX);
        return 2;
    }
    VIP_MEM_ATTRIBUTES rights = {.Ptag = NULL};
    CHECK(VipCreatePtag(nic, &rights.Ptag));
    CHECK(VipRegisterMem(nic, &memory, sizeof(memory), &rights, &handle));
    VIP_VI_ATTRIBUTES ours = {
        .ReliabilityLevel = VIP_SERVICE_RELIABLE_DELIVERY, .MaxTransferSize = TEXT_MAX, .Ptag = rights.Ptag};
    CHECK(VipCreateVi(nic, &ours, NULL, NULL, &vi));
    CHECK(VipNSInit(nic, NULL));

    /* A message that finds no receive is an error, so post one before connecting. */
    CHECK(VipPostRecv(vi, describe(&memory.recv, memory.in, TEXT_MAX), handle));
    VIP_NET_ADDRESS *local = new_address("localhost", argv[1], strlen(argv[1]));
    VIP_NET_ADDRESS *remote = new_address(argc == 4 ? argv[2] : "localhost", argv[1], strlen(argv[1]));
    if (argc == 2)
        serve(local, remote);
    else
        ask(local, remote, argv[3], strlen(argv[3]));
    free(local);
    free(remote);
    CHECK(VipCloseNic(nic));
    return 0;
}
