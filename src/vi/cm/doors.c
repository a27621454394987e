/* SPDX-License-Identifier: BSD-2-Clause */
/* Binds a listener's addresses, with one port, on every link that it is to have. */
#include "vi/cm/listener.h"

#include <errno.h>
#include <sodium.h>

#define PORT_TRIES 64
/* Ports for listeners that have only shared memory: above those that the kernel gives to TCP by default. */
#define SHM_PORT_FIRST 61000
#define SHM_PORT_COUNT (UINT16_MAX + 1 - SHM_PORT_FIRST)

static int open_link(struct vd_door *door, enum vd_link_kind kind, const struct vd_addr *addr)
{
    const struct vd_listener *listener = door->listener;
    const struct vd_link_opts opts = {
        .patient = listener->opts.flags & VD_LISTEN_PATIENT,
        .any_user = listener->opts.flags & VD_LISTEN_ANY_USER,
        .backlog = (uint32_t)vd_max(listener->opts.backlog, VD_CM_CROWD_MAX),
    };
    struct vd_link_listener *opened;
    const int status = vd_link_listen(listener->cm->worker, kind, addr, &opts, &opened);
    if (status < 0)
        return status;
    opened->accepted = vd_door_accepted;
    opened->owner = door;
    door->links[kind] = opened;
    return 0;
}

static void close_door(struct vd_door *door)
{
    for (size_t kind = 0; kind < VD_COUNT(door->links); kind++) {
        if (door->links[kind])
            door->links[kind]->close(door->links[kind]);
        door->links[kind] = NULL;
    }
}

static int open_shm_alone(struct vd_door *door)
{
    if (vd_addr_port(&door->addr) == 0)
        vd_addr_set_port(&door->addr, (uint16_t)(SHM_PORT_FIRST + randombytes_uniform(SHM_PORT_COUNT)));
    return open_link(door, VD_LINK_SHM, &door->addr);
}

/* An iWARP card shares its ports with TCP, which has this one; a request over TCP is then told of the other. */
static void add_card(struct vd_door *door)
{
    struct vd_addr addr = door->addr;
    int status = open_link(door, VD_LINK_RDMA, &addr);
    if (status < 0 && status != -ENODEV) {
        vd_addr_set_port(&addr, 0);
        status = open_link(door, VD_LINK_RDMA, &addr);
    }
    if (status < 0 && status != -ENODEV)
        VD_LOG(VD_LOG_WARN, "listening without the RDMA card: %s", door->listener->cm->worker->cause);
}

static int open_door(struct vd_door *door)
{
    const struct vd_listener *listener = door->listener;
    if (listener->only == VD_LINK_SHM)
        return open_shm_alone(door);

    const enum vd_link_kind first = listener->only == VD_LINK_RDMA ? VD_LINK_RDMA : VD_LINK_TCP;
    int status = open_link(door, first, &door->addr);
    if (status < 0 || listener->is_directory)
        return status;
    vd_addr_set_port(&door->addr, vd_addr_port(&door->links[first]->addr));

    /* Even a listener that takes no requests over shared memory is found and listed through its socket. */
    status = open_link(door, VD_LINK_SHM, &door->addr);
    if (status == 0 && listener->only == VD_LINK_AUTO && !vd_addr_is_loopback(&door->addr))
        add_card(door);
    return status;
}

void vd_doors_close(struct vd_listener *listener)
{
    while (listener->door_count > 0)
        close_door(&listener->doors[--listener->door_count]);
}

static int open_doors(struct vd_listener *listener, const struct vd_addr *addrs, size_t count)
{
    struct vd_worker *worker = listener->cm->worker;
    struct vd_cause absent = {0};
    for (size_t i = 0; i < count; i++) {
        struct vd_door *door = &listener->doors[listener->door_count];
        *door = (struct vd_door){.listener = listener, .addr = addrs[i]};
        door->addr.link = VD_LINK_AUTO;
        if (listener->door_count > 0)
            vd_addr_set_port(&door->addr, vd_addr_port(&listener->doors[0].addr));

        const int status = open_door(door);
        if (status == 0) {
            listener->door_count++;
            continue;
        }
        close_door(door);
        /* A name may have addresses that this host lacks, as `localhost` has where IPv6 is off. */
        if (status != -EADDRNOTAVAIL && status != -EAFNOSUPPORT && status != -ENODEV) {
            vd_doors_close(listener);
            return status;
        }
        if (absent.status == 0)
            vd_cause_set(&absent, status, "%s", worker->cause);
    }
    return listener->door_count > 0 ? 0 : vd_worker_fail(worker, absent.status, "%s", absent.text);
}

int vd_doors_open(struct vd_listener *listener, const struct vd_addr *addrs, size_t count)
{
    /* A port that was free on the first link and address may be taken on another. */
    const bool any_port = addrs[0].any.sa_family != AF_UNIX && vd_addr_port(&addrs[0]) == 0;
    int status = open_doors(listener, addrs, count);
    for (int tries = 1; any_port && status == -EADDRINUSE && tries < PORT_TRIES; tries++)
        status = open_doors(listener, addrs, count);
    return status;
}
